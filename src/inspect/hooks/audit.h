// --strict: follows each request from its post to its completion, and finds what hardware lets pass by luck.
// Any thread may call it. Its lock comes after all others.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "engine/send_queue.h"

namespace uroce::inspect {

class Audit : Immovable {
 public:
  explicit Audit(const engine::Process& self) : self_(self) {}

  // With the sizes that the program asked for.
  void add_cq(const ibv_cq* cq, uint32_t entries);
  void add_srq(const ibv_srq* srq, PdId pd, const ibv_srq_attr& asked);
  void add_qp(const ibv_qp* qp, const engine::QpContext& context, const ibv_qp_cap& asked);
  // Its requests are gone, with no completions.
  void reset(const ibv_qp* qp);
  void remove(const void* object);

  // Returns a digest of the data that it sends.
  uint64_t on_send(const engine::QpContext& qp, engine::SendWqe& entry, uint32_t occupied);
  // False if it cannot be carried out any more.
  bool before_sending(const engine::QpContext& qp, engine::SendWqe& entry, uint64_t digest);
  // `queue` is the ibv_qp or the ibv_srq.
  void on_receive(const void* queue, const ibv_recv_wr& wr, const void* posted_from);
  void on_completion(uint8_t device, ibv_wc& wc);
  void on_deregistration(uint32_t lkey);

 private:
  struct Send {
    uint64_t wr_id;
    std::vector<ibv_sge> sges;
    uint64_t digest;
    uint64_t answers_before;
    const void* posted_from;
  };
  struct Receive {
    std::vector<ibv_sge> sges;
    std::vector<uint64_t> claimed;  // Keys of buffers_.
    const void* posted_from;
  };
  struct Queue {
    PdId pd;
    const engine::QpContext* qp;  // Null for an SRQ.
    ibv_qp_cap asked;
    const ibv_cq* send_cq;
    const ibv_cq* recv_cq;
    const void* receives_at;
    std::deque<Send> sends;  // The signalled ones.
    std::multimap<uint64_t, Receive> receives;
    uint64_t answers = 0;
  };
  struct CqUse {
    uint32_t asked;
    int64_t owed = 0;
  };
  struct Buffer {
    uint64_t end;
    uint64_t wr_id;
  };

  std::optional<mem::Range> range_of(PdId pd, const ibv_sge& sge, bool only_if_pinned) const;
  std::span<std::byte> bytes_of(PdId pd, const ibv_sge& sge) const;
  bool is_unmapped(PdId pd, const ibv_sge& sge) const;
  std::optional<uint64_t> digest_of(PdId pd, std::span<const ibv_sge> sges) const;
  void owe(const ibv_cq* cq, int64_t completions);
  void finish_send(Queue& queue, const ibv_wc& wc);
  void finish_receive(Queue& queue, const Queue& qp, const ibv_wc& wc);
  void clear(Queue& queue);
  bool can_receive(const void* key, const Queue& queue) const;

  const engine::Process& self_;
  std::mutex mutex_;
  std::unordered_map<const void*, Queue> queues_;
  std::unordered_map<QpId, Queue*> qps_;
  std::unordered_map<const ibv_cq*, CqUse> cqs_;
  std::map<uint64_t, Buffer> buffers_;  // Of outstanding receives, by address. No two overlap.
};

}  // namespace uroce::inspect
