// An id's connection as iWARP has it: like a TCP connection, it needs no help from the program to begin or end, and it
// lasts exactly as long as both QPs do. Underneath, InfiniBand's messages carry it.
#include "cm/id.h"
#include "cm/manager.h"
#include "verbs/process.h"
#include "verbs/qp.h"

namespace uroce::cm {

bool Id::is_iwarp() const { return manager_.is_iwarp(); }

verbs::Qp* Id::find_qp(uint32_t number) const {
  const engine::QpContext* found =
      verbs::runtime().engine().qps().find(qp_id(place().device->index(), QueueNumber{number}));
  return found != nullptr ? dynamic_cast<verbs::Qp*>(found->handler) : nullptr;
}

verbs::Qp& Id::idle_qp(uint32_t number) const {
  verbs::Qp* found = find_qp(number);
  if (found == nullptr) {
    refuse(rule::kBadArgument,
           "conn_param.qp_num is {:#x}, which is no QP of this device\n  fix: on iWARP, create the QP before "
           "connecting, and pass its number",
           number);
  }
  if (!found->is_idle())
    refuse(rule::kCmState, "QP {:#x} has had a connection\n  fix: make a new QP, or move this one to RESET", number);
  return *found;
}

void Id::take_qp(uint32_t number) {
  idle_qp(number).join_connection(exchange().passive, [this](bool is_orderly) { on_qp_left(is_orderly); });
  iwarp_qpn_ = number;
}

ibv_qp* Id::qp_to_ready() const {
  if (!is_iwarp()) return qp;
  return iwarp_qpn_ ? find_qp(*iwarp_qpn_)->as_public() : nullptr;
}

void Id::release_qp(bool is_orderly) {
  if (const auto number = std::exchange(iwarp_qpn_, std::nullopt)) find_qp(*number)->leave_connection(is_orderly);
}

// Before the other side has confirmed, the protocol cannot disconnect. It is asked again then.
void Id::on_qp_left(bool is_orderly) {
  iwarp_qpn_.reset();
  exchange_->ends_in_order = is_orderly;
  manager_.with_protocol(&Protocol::disconnect, *exchange_);
}

void Id::disconnect_on_iwarp() {
  exchange();
  if (!was_established_ || !iwarp_qpn_) return;
  find_qp(*iwarp_qpn_)->catch_up();
  release_qp(true);
  on_qp_left(true);
}

int Id::iwarp_attributes(ibv_qp_attr& attr) const {
  const ibv_qp_state target = attr.qp_state;
  attr = {.qp_state = target, .port_num = place().port};
  if (exchange_ != nullptr && target == IBV_QPS_RTS) return IBV_QP_PORT;
  if (exchange_ != nullptr) attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  return IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT;
}

void Id::report_established(const proto::CmMessage& theirs) {
  was_established_ = true;
  proto::CmMessage shown = theirs;
  if (exchange_->passive) state_private_length(shown, 0);  // The request's event had it.
  // The library makes the active side's QP ready as the program takes the event, which then reads ESTABLISHED.
  post(event_about(exchange_->passive ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, shown));
}

bool Id::notice_on_iwarp(Notice notice, const proto::CmMessage& cause) {
  if (notice == Notice::kTimeWaitOver) return true;
  if (notice == Notice::kReply) {
    report_established(cause);
    manager_.with_protocol(&Protocol::confirm, *exchange_);
  }
  if (notice == Notice::kReply || notice == Notice::kEstablished) {
    if (!iwarp_qpn_) manager_.with_protocol(&Protocol::disconnect, *exchange_);
    return true;
  }
  if (!was_established_) {
    release_qp(false);
    return false;
  }
  const bool is_request = cause.kind == proto::CmKind::kDreq;
  const bool is_orderly = notice == Notice::kDisconnected &&
                          (is_request ? cause.private_data.front() != std::byte{} : exchange_->ends_in_order);
  release_qp(is_orderly);
  manager_.with_protocol(&Protocol::disconnect, *exchange_);
  state_ = State::kDisconnected;
  raise(RDMA_CM_EVENT_DISCONNECTED, is_orderly ? 0 : -ECONNRESET);
  return true;
}

}  // namespace uroce::cm
