// A QP's send side: checks each work request before accepting it, then hands the queue to the transport.
#pragma once

#include "direct/requester.h"
#include "verbs/cq.h"

namespace uroce::verbs {

class Sender : Immovable {
 public:
  // Some requests can be made through only one of these.
  enum class Via : uint8_t { kPostSend, kBindMw, kBuilder };

  Sender(Context& context, nic::QpContext& qp, QueueNumber qpn, Cq& cq, nic::Stripe stripe,
         const ibv_qp_init_attr_ex& attr);

  // Leaves `wr` at the request that is refused. Those before it stay posted, unless they came from a builder.
  Status post(ibv_send_wr*& wr, Via via) noexcept;

  // Only while the QP cannot send. They need the control lock, and no other.
  void use_wire(net::Wire& wire);
  void use_shared_memory();

  Spinlock& lock() { return *lock_; }

  // These need lock().
  nic::Transport& transport() { return *transport_; }
  nic::SendQueue& queue() { return queue_; }
  bool has_bound_windows() const { return has_bound_windows_; }

 private:
  Status accept(const ibv_send_wr& wr, Via via, uint32_t ahead);
  Status take_data(const ibv_send_wr& wr, nic::SendEntry& entry) const;
  Status take_target(const ibv_send_wr& wr, Via via, nic::SendEntry& entry);
  [[gnu::cold]] Status refuse_opcode(unsigned opcode) const;

  nic::Nic& nic_;
  nic::Stripe stripe_;
  Spinlock* lock_;
  nic::QpContext& qp_;
  const Profile& profile_;
  ibv_qp_cap cap_;
  uint32_t offered_opcodes_;
  uint8_t forced_flags_;
  bool has_bound_windows_ = false;
  nic::SendQueue queue_;
  direct::Requester direct_;
  std::optional<net::Wire::Attachment> on_wire_;
  nic::Transport* transport_ = &direct_;
};

}  // namespace uroce::verbs
