// A QP of any type but XRC receive: its queues, and what each change of state does to them.
#pragma once

#include "base/mlx5dv_abi.h"
#include "verbs/batch.h"
#include "verbs/capacity.h"
#include "verbs/qp_handle.h"
#include "verbs/sender.h"
#include "verbs/srq.h"
#include "verbs/vendor_rings.h"

namespace uroce::verbs {

class Qp final : public QpHandle, public mlx5dv::QpCalls, public engine::EventHandler {
 public:
  // Writes the granted capacities back.
  Qp(Context& context, ibv_qp_init_attr_ex& attr, const ExtendedQp& operations, const VendorQpOptions& vendor);

  // For any ibv_qp but an XRC receive QP.
  static Qp& of(ibv_qp* pointer) { return *static_cast<Qp*>(reinterpret_cast<ibv_qp_ex*>(pointer)); }

  bool inherited() const { return runtime_.inherited(); }
  const engine::QpContext& qp_context() const { return qp_; }
  Cq& send_cq() const { return *send_cq_.get(); }
  Cq* recv_cq() const { return recv_cq_.get(); }
  engine::ReceiveQueue* receives() { return receives_ ? &*receives_ : nullptr; }
  Sender& sender() { return sender_; }
  Batch* batch() { return batch_.get(); }  // Null unless the QP was made with send_ops_flags.
  const ibv_qp_cap& capacity() const { return cap_.usable; }
  uint32_t send_blocks() const { return cap_.send_blocks; }
  // What a ring holds has got past the library's checks, so in ERR it is flushed.
  Status post_receives(ibv_recv_wr*& wr, bool is_from_ring = false) noexcept;

  void modify(const ibv_qp_attr& attr, int mask) override;
  void query(ibv_qp_attr& attr, ibv_qp_init_attr& init_attr) override;
  void attach(const proto::Gid& group);
  void detach(const proto::Gid& group) { runtime_.groups().detach(qp_.id, group); }
  void retire() override;

  // Has a UD QP that is on the wire listen at each address that its port has now.
  void follow_addresses();
  void fail_if_using(const Cq& cq, Status cause);
  void fail_if_using(const Srq& srq, Status cause);
  // Carries out what only uroce has held back or not yet seen, since a card would have by now.
  void catch_up();
  void fail(Status cause);
  // Nothing that follows in that ring of the program's can be trusted to be where we think.
  void fail_on_ring(Status cause, std::string_view ring);
  WorkRings* rings() const { return rings_.get(); }
  void add_rings(std::unique_ptr<WorkRings> rings) {
    rings_ = std::move(rings);
    qp_.ring_asked_from = diag::CallSite::keep_always();
  }
  bool uses(const Object& other) const override { return other.is_among(pd_, send_cq_, recv_cq_, srq_); }

  // iwarp.cpp, for the connection manager.
  // `on_end` is called at most once, when the QP leaves the connection: in good order, or by a failure.
  void join_connection(bool is_passive, std::function<void(bool is_orderly)> on_end);
  // Never lets go of the control lock, and does not call `on_end`.
  void leave_connection(bool is_orderly);
  bool is_idle() const { return qp_.state == IBV_QPS_INIT && !on_end_; }

  // efa.cpp
  void publish_address_handles();
  void lose_address_handle(AhNumber number);

 private:
  void apply(const ibv_qp_attr& attr, int mask);

  // efa.cpp
  void begin_as_efa(const VendorQpOptions& options);

  // iwarp.cpp
  void begin_as_iwarp();
  void modify_as_iwarp(const ibv_qp_attr& attr, int mask);
  ibv_qp_state iwarp_state() const;
  void look_for_first_message();
  void tell_of_end();

  void handle_events() override;
  void flush();
  void look_after_sends();
  void look_after_receives();
  void look_after_wire();
  void report_last_receive();
  void discard_work();

  Runtime& runtime_;
  Use<Pd> pd_;
  Use<Cq> send_cq_;
  Use<Cq> recv_cq_;
  Use<Srq> srq_;
  QpCapacity cap_;
  bool signal_all_;
  uint8_t states_refusing_receives_;  // A bit for each ibv_qp_state.
  Quota read_resources_;
  bool last_receive_reported_ = false;
  bool is_failure_traced_ = false;
  std::optional<engine::Grace> before_last_receive_;
  std::optional<Instant> complain_of_jam_at_;
  struct AwaitedReceive {
    uint32_t position;
    Instant since;
  };
  std::optional<AwaitedReceive> awaited_receive_;
  std::function<void(bool)> on_end_;
  bool was_closed_in_order_ = false;
  std::optional<Instant> complain_of_silence_at_;

  QpEntry entry_;
  engine::QpContext& qp_;
  engine::InboxView inbox_{};
  Sender sender_;
  std::optional<engine::ReceiveQueue> receives_;
  std::unique_ptr<engine::ReceiveQueue> unsolicited_writes_;
  std::unique_ptr<Batch> batch_;
  std::unique_ptr<WorkRings> rings_;
};

// Of any type. Only a vendor's library gives `vendor`.
ibv_qp* create_qp(Context& context, ibv_qp_init_attr_ex& attr, const ExtendedQp& operations,
                  std::optional<VendorQpOptions> vendor = {});

}  // namespace uroce::verbs
