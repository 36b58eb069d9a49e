#include "transport/srd/responder.h"

namespace uroce::srd {
namespace {

using engine::Syndrome;

std::optional<Answer> objection(const engine::QpView& qp, const Origin& origin, const engine::Request& request) {
  const uint32_t qpn = qp.qpn().raw();
  if (origin.qkey != qp.qkey) [[unlikely]] {
    return Answer::failure(EfaStatus::kRemoteBadQp, reject(rule::kQkeyMismatch, "Q_Key {:#x} is not {:#x} of QP {:#x}",
                                                           origin.qkey, qp.qkey, qpn));
  }
  if (request.info().remote_right == 0) return std::nullopt;
  if (!origin.peer.has_ah) [[unlikely]] {
    return Answer::failure(EfaStatus::kRemoteUnknownPeer,
                           reject(rule::kUnknownPeer, "the PD of QP {:#x} has no address handle for our GID", qpn));
  }
  if (request.info().immediate && origin.writes_unsolicited != (qp.extension != engine::Offset::kNone)) [[unlikely]] {
    return Answer::failure(
        EfaStatus::kRemoteFeatureMismatch,
        reject(rule::kFeatureMismatch, "QP {:#x} has EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV, and QP {:#x} lacks it",
               origin.writes_unsolicited ? request.source_qpn.raw() : qpn,
               origin.writes_unsolicited ? qpn : request.source_qpn.raw()));
  }
  return std::nullopt;
}

}  // namespace

std::optional<Answer> check_arrival(const engine::Process& process, engine::QpView& qp, Endpoint port, QueueNumber qpn,
                                    ibv_qp_type type) noexcept {
  constexpr Pkey kOnlyPkey{0xffff};
  const auto [arrival, cause] = engine::check_arrival(process, qp, qp_id(port.device, qpn), type, port, kOnlyPkey);
  if (arrival == engine::Arrival::Kind::kArrives) [[likely]]
    return std::nullopt;
  if (arrival == engine::Arrival::Kind::kDelayed) return Answer{Answer::Kind::kDelayed};
  return Answer{cause.broken == &rule::kPortDown ? Answer::Kind::kUnanswered : Answer::Kind::kFinal,
                EfaStatus::kRemoteBadQp, cause};
}

Answer respond(engine::Initiator& initiator, const engine::QpView& qp, const Origin& origin, engine::Request request,
               mem::LocalBytes& data, engine::RingWaiter* waiter) noexcept {
  if (const auto answer = objection(qp, origin, request)) return *answer;
  const engine::Process& process = initiator.process();
  request.source_lid = static_cast<uint16_t>(origin.peer.number);
  request.wc_flags = origin.peer.has_ah ? shm::ReceiveCqe::kFromKnownPeer : 0;
  request.reads_in_flight = 0;
  if (qp.type == IBV_QPT_UD) request.offset = proto::kNetworkHeaderBytes;

  const engine::InboxView* inbox = &qp.own_inbox;
  engine::InboxView for_writes;
  const bool is_unsolicited = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM && origin.writes_unsolicited;
  if (is_unsolicited) {
    engine::Inbox named = qp.inbox;
    named.list = qp.extension;
    if (!for_writes.resolve(process, named)) return Answer::failure(EfaStatus::kRemoteBadQp, process.garbled("a QP"));
    request.wc_flags |= for_writes.wc_flags = shm::ReceiveCqe::kTookNoReceive;
    inbox = &for_writes;
  }
  engine::ClaimedReceive none;
  const engine::Reply reply = engine::respond_to_one_of_many(
      {process, qp, initiator, *inbox, qp.pd, none, waiter != nullptr && !is_unsolicited, waiter}, request, data,
      origin.runner);
  switch (reply.syndrome) {
    case Syndrome::kAck: return Answer::success();
    case Syndrome::kInRing: return {Answer::Kind::kInRing};
    case Syndrome::kNotReady:
      if (!is_unsolicited) return {Answer::Kind::kNotReady};
      [[fallthrough]];
    case Syndrome::kBusy: return {Answer::Kind::kDelayed, EfaStatus::kBusy};
    case Syndrome::kInvalidRequest: return Answer::failure(EfaStatus::kRemoteBadLength, reply.cause);
    case Syndrome::kAccessError: return Answer::failure(EfaStatus::kRemoteBadAddress, reply.cause);
    case Syndrome::kLocalMemoryGone: return Answer::failure(EfaStatus::kInvalidLkey, reply.cause);
    default: return Answer::failure(EfaStatus::kRemoteBadStatus, reply.cause);
  }
}

}  // namespace uroce::srd
