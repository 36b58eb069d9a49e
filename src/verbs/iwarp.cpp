// An iWARP QP, whose state follows its connection. Inside, the connection manager takes it through InfiniBand's states.
#include "engine/failure.h"
#include "engine/names.h"
#include "verbs/qp.h"

namespace uroce::verbs {

// A new QP is idle, which verbs shows as INIT.
void Qp::begin_as_iwarp() {
  qp_.is_iwarp = true;
  qp_.right_to_fetch |= IBV_ACCESS_REMOTE_WRITE;
  const ibv_qp_attr idle{.qp_state = IBV_QPS_INIT, .port_num = 1};
  QpChange{owner(), qp_, idle, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS}.apply(qp_);
}

ibv_qp_state Qp::iwarp_state() const {
  const ibv_qp_state state = qp_.state;
  if (state == IBV_QPS_ERR && was_closed_in_order_) return IBV_QPS_INIT;
  return state == IBV_QPS_RTR && qp_.awaits_first_message ? IBV_QPS_RTS : state;
}

void Qp::modify_as_iwarp(const ibv_qp_attr& attr, int mask) {
  const ibv_qp_state from = iwarp_state();
  const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? attr.qp_state : from;
  // Only librdmacm's address passes, and only that leads to RTR.
  if ((mask & IBV_QP_AV) != 0 || (qp_.state == IBV_QPS_RTR && (mask & IBV_QP_SQ_PSN) != 0)) return apply(attr, mask);
  if (to == IBV_QPS_ERR || (to == IBV_QPS_SQD && from != IBV_QPS_INIT)) {
    was_closed_in_order_ = to == IBV_QPS_SQD && from == IBV_QPS_RTS;
    apply({.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
  } else if (to == IBV_QPS_RTS && from != IBV_QPS_RTS) {
    refuse(rule::kIwarpNeedsCm, "QP {:#x} is in {}, and on iWARP only a connection takes it to RTS", qp_base.qp_num,
           engine::name_of(from));
  } else if (to == IBV_QPS_RESET || to == IBV_QPS_INIT) {
    if (from == IBV_QPS_RTS) {
      refuse(rule::kQpTransition, "QP {:#x} has an iWARP connection\n  fix: call rdma_disconnect first",
             qp_base.qp_num);
    }
    if (qp_.state == IBV_QPS_ERR) {
      apply({.qp_state = IBV_QPS_RESET}, IBV_QP_STATE);
      qp_.awaits_first_message = was_closed_in_order_ = false;
      begin_as_iwarp();
    }
    if (qp_.state == IBV_QPS_INIT) apply(attr, mask & (IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
  }
  if ((mask & IBV_QP_STATE) != 0) qp_base.state = to;
}

void Qp::join_connection(bool is_passive, std::function<void(bool)> on_end) {
  on_end_ = std::move(on_end);
  qp_.awaits_first_message = is_passive && !owner().profile().passive_may_send_first;
  complain_of_silence_at_.reset();
}

void Qp::leave_connection(bool is_orderly) {
  on_end_ = nullptr;
  if (qp_.state == IBV_QPS_ERR) return;
  was_closed_in_order_ = is_orderly;
  qp_.state.store(IBV_QPS_ERR);
  handle_events();
}

void Qp::tell_of_end() {
  if (on_end_) std::exchange(on_end_, nullptr)(was_closed_in_order_);
}

void Qp::look_for_first_message() {
  const ScopedLock lock{sender_.lock()};
  if (!qp_.awaits_first_message || qp_.state != IBV_QPS_RTR) return;
  const Instant now = Clock::now();
  if (qp_.shared.established != 0) {
    qp_.state.change(IBV_QPS_RTR, IBV_QPS_RTS);
    return sender_.run();
  }
  if (sender_.queue().occupied() == 0 || complain_of_silence_at_ == kNever) return;
  if (!complain_of_silence_at_) complain_of_silence_at_ = now + engine::kLongWait;
  if (now < *complain_of_silence_at_) return owner().engine().handle_events_by(*complain_of_silence_at_, qp_.id);
  complain_of_silence_at_ = kNever;
  diag::note_subject(qp_.id);
  warn(
      diag::Origin::posted_from(sender_.queue().front().posted_from),
      reject(
          rule::kIwarpPassiveFirst,
          "this side called rdma_accept, its peer has sent nothing, and the profile's passive_may_send_first is false"),
      "a SEND on QP {:#x} is waiting", qp_base.qp_num);
}

}  // namespace uroce::verbs
