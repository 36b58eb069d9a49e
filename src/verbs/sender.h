// A QP's send side: checks each work request before accepting it, then hands the queue to the transport.
#pragma once

#include "transport/dc/initiator.h"
#include "transport/local/requester.h"
#include "transport/srd/requester.h"
#include "verbs/cq.h"
#include "verbs/efa.h"
#include "verbs/interceptor.h"
#include "verbs/qp_entry.h"
#include "verbs/vendor_requests.h"

namespace uroce::verbs {

// An SRD request has both a UD address and a remote one, and ibv_send_wr has those in one union. So the second goes
// here.
inline void set_srd_remote(ibv_send_wr& wr, uint32_t rkey, uint64_t address) {
  wr.bind_mw = {nullptr, rkey, {nullptr, address}};
}

class Sender : Immovable {
 public:
  // Some requests can be made through only one of these.
  enum class Via : uint8_t { kPostSend, kBindMw, kBuilder, kRing };

  Sender(Context& context, QpEntry& entry, Cq& cq, engine::Shard shard, const ibv_qp_init_attr_ex& attr,
         const VendorQpOptions& vendor);

  // Leaves `wr` at the request that is refused. Those before it stay posted, unless they came from a builder.
  Status post(ibv_send_wr*& wr, Via via, const void* posted_from) noexcept;

  // For an entry of ConnectX's ring. False if the queue is full.
  bool post_entry(const WorkRequest& wr) noexcept;
  // For an entry of EFA's, which cannot be refused either. Explains it. False if the queue is full.
  [[gnu::cold]] bool post_failure(uint64_t wr_id, proto::EfaStatus status, Status cause) noexcept;
  uint32_t entry_bytes() const { return send_entry_bytes(cap_.max_inline_data, quirks_.inline_writes); }  // On EFA.

  // Only while the QP cannot send. They need the control lock, and no other.
  void use_wire(roce::Wire& wire);
  void use_shared_memory();

  Spinlock& lock() { return *lock_; }

  // These need lock().
  engine::Transport& transport() { return *transport_; }
  engine::SendQueue& queue() { return queue_; }
  // Runs the transport, with those held-back requests that are due.
  void run();
  // The same, with all that only --strict, --chaos or SRD's reordering holds back.
  void catch_up();
  void fail_requests_to(AhNumber ah) {
    if (srd_) srd_->fail_requests_to(ah);
  }
  dc::Initiator* dci() const { return dci_.get(); }
  void forget_requests();
  bool has_bound_windows() const { return has_bound_windows_; }

 private:
  // What this NIC looks at during the post, and others only when they carry out the request.
  struct Quirks {
    Quirks(const Profile& profile, const VendorQpOptions& vendor);
    bool checks_keys, checks_alignment, checks_datagrams, checks_solicited, is_efa, inline_writes;
    bool any = checks_keys || checks_alignment || checks_datagrams || checks_solicited || is_efa;
  };

  bool is_full(uint32_t ahead) const { return queue_.occupied() + ahead >= queue_.depth(); }
  engine::Transport& home_transport() {
    if (dci_) return *dci_;
    return srd_ ? static_cast<engine::Transport&>(*srd_) : local_;
  }
  void move_to(engine::Shard shard);
  void commit(uint32_t count);
  [[gnu::cold, gnu::noinline]] void commit_with_hooks(uint32_t count);
  [[gnu::cold, gnu::noinline]] void commit_before_refused(uint32_t count);
  Status accept(const ibv_send_wr& wr, Via via, uint32_t ahead);
  Status take(const ibv_send_wr& wr, Via via, uint32_t ahead);
  Status take_offered(const ibv_send_wr& wr, Via via, uint32_t ahead);
  Status take_data(const ibv_send_wr& wr, const engine::OpcodeInfo& info, uint32_t sge_count,
                   engine::SendWqe& entry) const;
  Status take_target(const ibv_send_wr& wr, const engine::OpcodeInfo& info, Via via, engine::SendWqe& entry);
  // sender_vendor.cpp
  [[gnu::noinline]] Status take_unusual(const ibv_send_wr& wr, Via via, uint32_t ahead);
  void take_entry(const ibv_send_wr& wr, const VendorFields& fields, uint32_t ahead);
  Status take_vendors(const ibv_send_wr& wr, const VendorFields& fields, uint8_t opcode, std::span<const ibv_sge> sges,
                      uint32_t ahead);
  Status take_address(const VendorFields* fields, engine::SendWqe& entry) const;

  // sender_refusals.cpp
  [[gnu::noinline]] Status check_atomic_buffer(engine::SendWqe& entry) const;
  [[gnu::noinline]] Status check_early(engine::SendWqe& entry) const;
  Status check_for_efa(const engine::SendWqe& entry) const;
  void decide(uint64_t wr_id, unsigned flags, uint32_t ahead, uint8_t status, uint8_t vendor_error);
  [[gnu::cold, gnu::noinline]] Status objection_to_state(ibv_qp_state state, const ibv_send_wr* first);
  [[gnu::noinline]] Status objection_to_ah(const ibv_ah* ah) const;
  [[gnu::cold, gnu::noinline]] Status refuse_opcode(unsigned opcode) const;
  [[gnu::cold, gnu::noinline]] Status refuse_full_queue(uint32_t ahead);
  // Gives `cause` back, unless this NIC reports it in the completion.
  [[gnu::cold, gnu::noinline]] Status accept_to_fail(const ibv_send_wr& wr, uint32_t ahead, Status cause);

  Context& context_;
  engine::Engine& engine_;
  engine::Shard shard_;
  Spinlock* lock_;
  engine::QpContext& qp_;
  const Profile& profile_;
  ibv_qp_cap cap_;
  uint32_t offered_opcodes_;
  uint32_t opcodes_of_builders_;  // These two are those that need nothing of a vendor's.
  uint32_t opcodes_of_post_send_;
  uint32_t largest_message_;
  uint32_t most_read_sges_;
  uint8_t unready_states_;  // A bit for each ibv_qp_state.
  uint8_t heeded_flags_;
  uint8_t forced_flags_;
  Quirks quirks_;
  bool has_bound_windows_ = false;
  const void* posted_from_ = nullptr;
  engine::SendQueue queue_;
  std::unique_ptr<Interceptor> interceptor_;
  local::Requester local_;
  std::optional<roce::Wire::Attachment> on_wire_;
  std::unique_ptr<srd::Requester> srd_;  // It finds the way of each request by itself.
  std::unique_ptr<dc::Initiator> dci_;   // So does this.
  engine::Transport* transport_ = &home_transport();
  engine::Shard shard_in_use_ = shard_;  // Whose lock lock_ is.
};

}  // namespace uroce::verbs
