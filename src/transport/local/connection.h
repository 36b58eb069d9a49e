// Carries an RC, UC, XRC or DC request to its target, and fails it wherever the wire would.
#pragma once

#include "engine/announcer.h"
#include "engine/atomics.h"
#include "engine/engine.h"
#include "engine/gather.h"
#include "engine/responder.h"
#include "transport/local/step.h"

namespace uroce::local {

class Connection {
 public:
  // `waiter` hears of the requests that end in the ring.
  Connection(engine::Engine& engine, engine::QpContext& qp, engine::Initiator& own, engine::RingWaiter& waiter)
      : peers_(engine.peers()), qp_(qp), own_(own), waiter_(waiter), proxied_(engine.peers()) {}

  // The caller ends the epoch once it has completed the request.
  Step attempt(engine::SendWqe& wqe, engine::EpochGuard& epoch) noexcept;
  // For a READ that was served from the ring.
  Step place_fetched(engine::SendWqe& wqe, const std::byte* fetched) noexcept;
  // The same as attempt. If it fills in `late`, the request has been accepted and make_late_copy must follow.
  [[gnu::cold, gnu::noinline]] Step attempt_late(engine::SendWqe& wqe, std::optional<engine::LateCopy>& late) noexcept;
  [[gnu::cold, gnu::noinline]] Step make_late_copy(engine::SendWqe& wqe, const engine::LateCopy& late) noexcept;
  // After an attempt that succeeded.
  bool has_relaxed_ordering(const engine::SendWqe& wqe) const {
    return engine::has_relaxed_ordering(at_peer_->process(), wqe.remote.rkey);
  }
  // Of the last attempt that reached a process.
  engine::RingWriter& ring() const { return at_peer_->ring(); }

  // A completion tells the program that all earlier WRITEs are in place.
  [[gnu::noinline]] void place_writes_before(const engine::SendWqe& wqe) noexcept;
  // Requests that are posted together would be in flight together.
  void begin_burst() {
    if (!proxied_) reads_in_flight_ = 0;
  }
  // Gives up the request that is under way.
  void abandon() noexcept {
    proxied_.abandon();
    announcer_ = {};
  }

  // As if it had refused a request with this status.
  [[gnu::cold, gnu::noinline]] void fail_peer(ibv_wc_status status) noexcept;

  Psn next_psn{0};
  uint8_t peers_rnr_timer() const { return peer_.min_rnr_timer; }

 private:
  // With what is read most, in a form that the compiler can keep in registers or know beforehand.
  struct Work {
    engine::SendWqe& wqe;
    uint8_t opcode;
    uint32_t length;
    uint32_t packets;
    bool is_one_piece;

    const engine::OpcodeInfo& info() const { return engine::kOpcodes[opcode]; }
    uint32_t bytes_on_wire() const { return info().operation == engine::Operation::kFlush ? 0 : length; }
  };

  // Most requests have one piece of data. Each such opcode has a copy of the code, with nothing else in its frame.
  template <uint8_t kOpcode>
  [[gnu::flatten, gnu::noinline]] Step attempt_simple(engine::SendWqe& wqe, engine::EpochGuard& epoch) noexcept;
  [[gnu::flatten, gnu::noinline]] Step attempt_any(engine::SendWqe& wqe, engine::EpochGuard& epoch) noexcept;
  Work work_of(engine::SendWqe& wqe, uint8_t opcode, bool is_one_piece) const;
  Step attempt(Work work, engine::EpochGuard& epoch);
  Step deliver(Work work, mem::LocalBytes& data, engine::EpochGuard& epoch);
  bool is_as_last_checked() const;
  [[gnu::noinline]] std::optional<Step> find_peer();
  [[gnu::noinline]] std::optional<Step> check_peer();
  [[gnu::cold, gnu::noinline]] bool is_heard(const engine::SendWqe& wqe);
  Status check_reverse_path() const;
  [[gnu::noinline]] Step deliver_to_srq(Work work, mem::LocalBytes& data);
  [[gnu::noinline]] Step deliver_to_dct(Work work, mem::LocalBytes& data);
  Step submit(const engine::Target& target, Work work, mem::LocalBytes& data, bool is_dct = false);
  [[gnu::cold, gnu::noinline]] Step refuse_mtu(const engine::SendWqe& wqe) const;
  [[gnu::noinline]] Step collect_atomic(const engine::SendWqe& wqe, mem::LocalBytes& data);
  [[gnu::noinline]] Step lost(Status cause) const;
  [[gnu::noinline]] Step refused(engine::Reply reply) const;
  QueueNumber peer_qpn() const { return QueueNumber{qp_.attr.dest_qp_num}; }
  QpId peer_id() const { return qp_id(qp_.route.to.device, peer_qpn()); }
  bool reliable() const { return qp_.type != IBV_QPT_UC; }

  engine::Peers& peers_;
  engine::QpContext& qp_;
  engine::Initiator& own_;
  engine::RingWaiter& waiter_;
  ProcessId peers_process_ = ProcessId::kNone;
  engine::Initiator* at_peer_ = nullptr;  // It and peer_ hold only while that process is found.
  uint32_t found_at_revision_ = 0;        // Of our QP.
  uint32_t reads_in_flight_ = 0;
  // A UC responder takes its PSN from the first packet of each message, and a DCT from each new connection.
  bool shares_psn_ = reliable() && qp_.type != engine::kDci;
  bool has_many_targets_ = qp_.type == IBV_QPT_XRC_SEND || qp_.type == engine::kDci;
  bool checked_ = false;
  bool has_unplaced_write_ = false;  // Perhaps; see place_write_with_immediate.
  engine::QpView peer_{};
  engine::ClaimedReceive arriving_;  // Always empty, since messages arrive whole.
  engine::PendingAtomic proxied_;
  engine::Announcer announcer_;
  std::optional<engine::LateCopy>* late_copy_ = nullptr;
};

}  // namespace uroce::local
