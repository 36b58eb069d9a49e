// Follows each request from its post to its completion. Under --strict it finds what hardware lets pass by luck, and
// under a memory checker it tells the checker what the device does. Any thread may call it. Its lock comes after all
// others.
#pragma once

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "inspect/hooks/capacities.h"
#include "inspect/hooks/receives.h"
#include "inspect/hooks/registrations.h"
#include "inspect/hooks/sends.h"

namespace uroce::inspect {

class Audit : Immovable {
 public:
  Audit(const engine::Process& self, engine::KeyTable& keys, bool is_strict)
      : self_(self), keys_(keys), is_strict_(is_strict), sends_(self), registrations_(self, keys) {}

  bool is_strict() const { return is_strict_; }
  Registrations& registrations() { return registrations_; }

  // With the sizes that the program asked for.
  void add_cq(const ibv_cq* cq, uint32_t entries);
  void add_srq(const ibv_srq* srq, PdId pd, const engine::ReceiveQueue& receives, const ibv_srq_attr& asked);
  void add_qp(const ibv_qp* qp, const engine::SendQueue& sends, const ibv_qp_cap& asked);
  // Its requests are gone, with no completions.
  void reset(const ibv_qp* qp);
  void remove(const void* object);

  void add_region(uint32_t key, mem::Range range, bool is_shared, const void* registered_from);
  void before_deregistration(uint32_t lkey);
  void remove_region(uint32_t key);
  void on_fork();

  // Inline data is read before the request gets here.
  void before_posting(const ibv_send_wr* chain);
  // These need the QP's shard lock. `remote` is only for --strict.
  void on_send(const engine::QpContext& qp, engine::SendWqe& entry, uint32_t position,
               std::optional<RemoteBytes> remote);
  // False if it cannot be carried out any more.
  bool before_sending(const engine::QpContext& qp, uint32_t position, std::optional<uint32_t> remote_digest);
  void on_moved(const engine::QpContext& qp, uint32_t posted_at, uint32_t position);
  void on_fetched(const engine::QpContext& qp, uint32_t position);

  // `queue` is the ibv_qp or the ibv_srq. One post at a time is between these two. `refused` may be null.
  void before_receives(const void* queue, const ibv_recv_wr* chain, const void* posted_from);
  void after_receives(const void* queue, const ibv_recv_wr* refused);

  void on_completion(uint8_t device, ibv_wc& wc);
  void on_empty_poll();
  void on_access(const engine::RemoteAccess& access);

 private:
  struct Queue {
    ibv_qp_cap asked;
    Receives::Queue receives;
    std::optional<Sends::Queue> sends;  // An SRQ has none.
    const ibv_cq* send_cq = nullptr;
    const ibv_cq* recv_cq = nullptr;
    const void* receives_at = nullptr;
    std::optional<uint32_t> last_message{};  // The position of its last SEND.
  };

  std::vector<Buffer> buffers_of(PdId pd, std::span<const ibv_sge> sges, bool is_write, const void* posted_from,
                                 const std::function<std::string()>& request);
  void retire_sends(Queue& queue, bool are_polled);
  void finish_receive(Queue& queue, const engine::QpContext& qp, const ibv_wc& wc);
  void clear(Queue& queue);
  bool can_receive(const Receives::Queue& receives) const;

  const engine::Process& self_;
  engine::KeyTable& keys_;
  bool is_strict_;
  bool has_checker_ = checkers::is_any_present();
  std::mutex mutex_;
  std::unordered_map<const void*, Queue> queues_;
  std::unordered_map<QpId, Queue*> qps_;
  CqLoads cq_loads_;
  Sends sends_;
  Receives receives_;
  Registrations registrations_;
  std::vector<std::pair<const ibv_recv_wr*, Receives::Place>> prepared_;
  std::unordered_set<uint32_t> used_by_peers_;  // Regions whose bytes may be read at any time, and so get no more junk.
};

}  // namespace uroce::inspect
