#include "transport/local/connection.h"

#include "engine/xrc.h"
#include "proto/timers.h"
#include "transport/local/arrival.h"

namespace uroce::local {

using engine::Process;
using engine::QpContext;
using engine::SendWqe;
using engine::Syndrome;
using mem::LocalBytes;

Step Connection::attempt(SendWqe& entry) noexcept {
  engine::Pieces pieces;
  const Status local = engine::gather(engine_.shared(), qp_, entry, pieces.data());
  if (!local.ok()) [[unlikely]] {
    // A NIC looks at the place for a response only when that arrives, so the responder's verdict comes first.
    if (!entry.info().fetches()) return Step::failure(IBV_WC_LOC_PROT_ERR, local);
    pieces[0] = {nullptr, entry.length};
  }
  LocalBytes data{pieces.data()};

  Step step{};
  if (errand_) [[unlikely]] {
    step = collect_errand(entry, data);
  } else if (!qp_.route.is_local() || qp_.unplugged.load(std::memory_order_relaxed)) [[unlikely]] {
    step = lost(qp_.unplugged ? own_port_is_down() : leads_nowhere(qp_.route));
  } else if (const engine::Contact contact = engine_.peers().reach(peer_qpn().peer_id()); contact.process != nullptr)
      [[likely]] {
    step = deliver(*contact.process, entry, data);
  } else {
    step = contact.pending ? Step::delayed() : lost(no_process(peer_qpn(), next_psn != Psn{qp_.attr.sq_psn}));
  }
  if (step.kind != Step::Kind::kFinished || step.status != IBV_WC_SUCCESS) [[unlikely]]
    return step;
  next_psn = next_psn + proto::packets_for(entry.info().operation == engine::Operation::kFlush ? 0 : entry.length,
                                           qp_.attr.path_mtu);
  return local.ok() ? step : Step::failure(IBV_WC_LOC_PROT_ERR, local);
}

Step Connection::deliver(Process& process, SendWqe& entry, LocalBytes& data) {
  const engine::EpochGuard visit{process, initiator_};
  if (!visit.admitted()) [[unlikely]]
    return Step::delayed();
  QpContext& peer = process.shared().qps[peer_qpn().index()];
  const Instant revised = peer.revised;
  const bool xrc = qp_.type == IBV_QPT_XRC_SEND;
  if (const Status status =
          engine::check_arrival(process, peer_qpn(), xrc ? IBV_QPT_XRC_RECV : qp_.type, qp_.route.to, qp_.pkey);
      !status.ok())
    return lost(status);
  if (const Status status = check_reverse_path(peer); !status.ok()) [[unlikely]]
    return lost(status);
  // A UC responder takes its PSN from the first packet of each message.
  if (reliable() && peer.expected_psn != next_psn) [[unlikely]] {
    return lost(reject(rule::kPsnMismatch, "this request has PSN {:#x}, QP {:#x} expects {:#x}", next_psn.raw(),
                       peer.qpn.raw(), peer.expected_psn.raw()));
  }
  engine::note_first_packet(process, peer);
  if (!express_.settle(process, peer)) [[unlikely]]
    return Step::delayed();
  express_.open(peer, revised);
  return xrc ? deliver_to_srq(process, peer, entry, data)
             : submit({process, peer, process, peer.inbox, peer.pd, arriving_}, entry, data);
}

Status Connection::check_reverse_path(const QpContext& peer) const {
  if (peer.route.to != qp_.route.from) {
    return reject(rule::kPeerAddress, "QP {:#x} is connected to GID {}, not to {}", peer.qpn.raw(),
                  peer.route.header.destination.text(), qp_.route.header.source.text());
  }
  if (reliable() && QueueNumber{peer.attr.dest_qp_num} != qp_.qpn) {
    return reject(rule::kPeerAddress, "QP {:#x} sends its answers to QP {:#x}", peer.qpn.raw(), peer.attr.dest_qp_num);
  }
  return {};
}

[[gnu::noinline]] Step Connection::deliver_to_srq(Process& process, QpContext& peer, SendWqe& entry, LocalBytes& data) {
  const engine::XrcTarget srq{engine_, initiator_, process, peer, entry.remote.srq};
  return srq.process == nullptr
             ? refused(srq.refusal)
             : submit({process, peer, *srq.process, *srq.inbox, srq.inbox->pd, arriving_}, entry, data);
}

Status Connection::check_read_depth(const QpContext& peer, const SendWqe& entry) {
  if (entry.has(IBV_SEND_FENCE)) reads_in_flight_ = 0;
  reads_in_flight_ = std::min<uint32_t>(reads_in_flight_ + 1, qp_.attr.max_rd_atomic);
  if (std::max(reads_in_flight_, 1U) <= peer.attr.max_dest_rd_atomic) return {};
  return reject(rule::kReadDepth, "{} READs and atomics are in flight, and max_dest_rd_atomic of QP {:#x} is {}",
                reads_in_flight_, peer.qpn.raw(), peer.attr.max_dest_rd_atomic);
}

Step Connection::submit(const engine::Target& target, SendWqe& entry, LocalBytes& data) {
  QpContext& peer = target.qp;
  const engine::OpcodeInfo& info = entry.info();
  const uint32_t bytes = info.operation == engine::Operation::kFlush ? 0 : entry.length;
  const ibv_mtu mtu = qp_.attr.path_mtu;
  if (mtu != peer.attr.path_mtu && bytes > proto::mtu_bytes(std::min(mtu, peer.attr.path_mtu))) [[unlikely]] {
    const Status cause = reject(rule::kPathMtu, "{} bytes travel in packets of {} here and of {} at QP {:#x}", bytes,
                                proto::mtu_bytes(mtu), proto::mtu_bytes(peer.attr.path_mtu), peer.qpn.raw());
    if (info.fetches()) return Step::failure(IBV_WC_BAD_RESP_ERR, cause);
    return refused(engine::refuse_request(target.qp_process, peer, Syndrome::kInvalidRequest, cause));
  }
  if (info.needs_read_depth()) {
    if (const Status status = check_read_depth(peer, entry); !status.ok()) [[unlikely]]
      return refused(engine::refuse_request(target.qp_process, peer, Syndrome::kInvalidRequest, status));
  }

  const engine::Request request{entry.opcode,
                                entry.has(IBV_SEND_SOLICITED),
                                0,
                                0,
                                entry.length,
                                entry.immediate,
                                entry.remote.rkey,
                                entry.remote.address,
                                entry.remote.operand,
                                entry.remote.swap,
                                qp_.qpn};
  const engine::Reply reply = engine::respond(target, initiator_, request, data);
  if (reply.syndrome == Syndrome::kAck || reply.syndrome == Syndrome::kOwnerWorking) [[likely]] {
    peer.expected_psn = next_psn + proto::packets_for(bytes, mtu);
    if (reply.syndrome == Syndrome::kAck) [[likely]]
      return Step::success();
    errand_.begin(target.process, initiator_);
    return Step::delayed();
  }
  // A process that dies during a copy takes its memory along, but refuses nothing.
  if (!target.qp_process.alive()) return lost(no_process(peer_qpn(), true));
  peers_rnr_timer_ = peer.attr.min_rnr_timer;
  return refused(reply);
}

Step Connection::collect_errand(const SendWqe& entry, LocalBytes& data) {
  using enum engine::PendingErrand::Outcome;
  uint64_t found = 0;
  const auto outcome = errand_.collect(engine_.peers(), found);
  if (outcome == kWaiting) return Step::delayed();
  if (outcome == kRefused)
    return Step::failure(IBV_WC_REM_ACCESS_ERR, engine::errand_refusal(entry.remote.address, entry.remote.rkey));
  if (outcome == kOwnerGone) return lost(no_process(peer_qpn(), true));
  if (entry.info().fetches()) data.put(found);
  return Step::success();
}

void Connection::fail_peer(ibv_wc_status status) noexcept {
  engine::Process* process = qp_.route.is_local() ? engine_.peers().reach(peer_qpn().peer_id()).process : nullptr;
  if (process == nullptr) return;
  const engine::EpochGuard visit{*process, initiator_};
  QpContext& peer = process->shared().qps[peer_qpn().index()];
  if (peer.qpn != peer_qpn() || QueueNumber{peer.attr.dest_qp_num} != qp_.qpn) return;
  static_cast<void>(engine::refuse_request(
      *process, peer, status == IBV_WC_REM_ACCESS_ERR ? Syndrome::kAccessError : Syndrome::kInvalidRequest,
      reject(rule::kFaultInjected, "the fault was injected at QP {:#x}", qp_.qpn.raw())));
}

Step Connection::lost(Status cause) const {
  if (reliable()) return Step::unanswered(cause);
  warn(cause, "a UC message from QP {:#x} was not delivered", qp_.qpn.raw());
  return Step::success();
}

Step Connection::refused(engine::Reply reply) const {
  if (!reliable())
    return lost(reply.cause.ok() ? reject(rule::kNoReceive, "QP {:#x} has no receive posted", peer_qpn().raw())
                                 : reply.cause);
  switch (reply.syndrome) {
    case Syndrome::kNotReady: return Step::not_ready();
    case Syndrome::kInvalidRequest: return Step::failure(IBV_WC_REM_INV_REQ_ERR, reply.cause);
    case Syndrome::kAccessError: return Step::failure(IBV_WC_REM_ACCESS_ERR, reply.cause);
    case Syndrome::kOperationError: return Step::failure(IBV_WC_REM_OP_ERR, reply.cause);
    default: return Step::delayed();
  }
}

}  // namespace uroce::local
