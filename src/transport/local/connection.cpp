#include "transport/local/connection.h"

#include "engine/loopback.h"
#include "engine/xrc.h"
#include "proto/timers.h"
#include "transport/local/arrival.h"

namespace uroce::local {
namespace {

using engine::SendWqe;
using engine::Syndrome;
using mem::LocalBytes;

constexpr ibv_qp_type type_of_peer(ibv_qp_type type) {
  if (type == engine::kDci) return engine::kDct;
  return type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : type;
}

}  // namespace

Step Connection::attempt(SendWqe& wqe, engine::EpochGuard& epoch) noexcept {
  const bool is_one_piece = wqe.length != 0 && (wqe.has(IBV_SEND_INLINE) || wqe.sge_count == 1);
  if (is_one_piece && wqe.opcode == IBV_WR_RDMA_WRITE) return attempt_simple<IBV_WR_RDMA_WRITE>(wqe, epoch);
  if (is_one_piece && wqe.opcode == IBV_WR_SEND) return attempt_simple<IBV_WR_SEND>(wqe, epoch);
  if (is_one_piece && wqe.opcode == IBV_WR_RDMA_READ) return attempt_simple<IBV_WR_RDMA_READ>(wqe, epoch);
  return attempt_any(wqe, epoch);
}

template <uint8_t kOpcode>
Step Connection::attempt_simple(SendWqe& wqe, engine::EpochGuard& epoch) noexcept {
  if (wqe.length == 0) __builtin_unreachable();
  return attempt(work_of(wqe, kOpcode, true), epoch);
}

Step Connection::attempt_any(SendWqe& wqe, engine::EpochGuard& epoch) noexcept {
  return attempt(work_of(wqe, wqe.opcode, false), epoch);
}

Connection::Work Connection::work_of(SendWqe& wqe, uint8_t opcode, bool is_one_piece) const {
  Work work{wqe, opcode, wqe.length, 0, is_one_piece};
  work.packets = proto::packets_for(work.bytes_on_wire(), qp_.attr.path_mtu);
  return work;
}

Step Connection::attempt(Work work, engine::EpochGuard& epoch) {
  SendWqe& wqe = work.wqe;
  engine::Pieces pieces;
  const Status local =
      engine::gather(own_, qp_, wqe, pieces.data(), work.info(), work.is_one_piece ? 1 : wqe.sge_count);
  if (!local.ok()) [[unlikely]] {
    // A NIC looks at the place for a response only when that arrives, so the responder's verdict comes first.
    if (!work.info().fetches()) return Step::failure(IBV_WC_LOC_PROT_ERR, local);
    pieces[0] = {nullptr, wqe.length};
  }
  LocalBytes data = engine::bytes_of(wqe, pieces.data());
  const Step step = proxied_ ? collect_atomic(wqe, data) : deliver(work, data, epoch);
  if (step.kind > Step::Kind::kInRing || step.status != IBV_WC_SUCCESS) [[unlikely]]
    return step;
  next_psn = next_psn + work.packets;
  return local.ok() || step.kind == Step::Kind::kInRing ? step : Step::failure(IBV_WC_LOC_PROT_ERR, local);
}

Step Connection::place_fetched(SendWqe& wqe, const std::byte* fetched) noexcept {
  engine::Pieces pieces;
  // A ring may be settled in the middle of another request.
  std::vector<mem::Piece> of_another = std::move(own_.many_pieces());
  const Status local = engine::gather(own_, qp_, wqe, pieces.data());
  LocalBytes data = engine::bytes_of(wqe, pieces.data());
  if (local.ok()) data.copy_in(fetched, wqe.length);
  own_.many_pieces() = std::move(of_another);
  if (!local.ok()) return Step::failure(IBV_WC_LOC_PROT_ERR, local);
  return data.is_gone() ? Step::failure(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone()) : Step::success();
}

Step Connection::attempt_late(SendWqe& wqe, std::optional<engine::LateCopy>& late) noexcept {
  engine::EpochGuard epoch;
  late_copy_ = &late;
  const Step step = attempt_any(wqe, epoch);
  late_copy_ = nullptr;
  return step;
}

// The epoch in which it was accepted has ended, so the target may have withdrawn the key.
Step Connection::make_late_copy(SendWqe& wqe, const engine::LateCopy& late) noexcept {
  engine::Pieces pieces;
  if (const Status local = engine::gather(own_, qp_, wqe, pieces.data()); !local.ok())
    return Step::failure(IBV_WC_LOC_PROT_ERR, local);
  LocalBytes data = engine::bytes_of(wqe, pieces.data());
  engine::Process& process = at_peer_->process();
  const engine::KeyUse use{late.key.key, wqe.info().remote_right, late.key.pd,
                           peer_id(),    wqe.remote.address,      wqe.length};
  for (Backoff backoff;; backoff.pause()) {
    engine::EpochGuard epoch;
    if (!process.alive()) return lost(no_process(peer_qpn(), {}, true));
    if (!epoch.enter(*at_peer_, peer_id(), use.key)) continue;  // It is moving its pages.
    engine::KeyView* key = at_peer_->use_key(use);
    if (key == nullptr) return Step::failure(IBV_WC_REM_ACCESS_ERR, engine::key_refusal(process, use));
    const bool copied =
        wqe.info().fetches()
            ? process.memory().copy<mem::Direction::kFromOwner>(key->region, late.address, wqe.length, data)
            : process.memory().copy<mem::Direction::kToOwner>(key->region, late.address, wqe.length, data);
    if (copied) return Step::success();
    return data.is_gone() ? Step::failure(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone())
                          : Step::failure(IBV_WC_REM_ACCESS_ERR, engine::memory_gone(use.key, use.iova));
  }
}

// What depends only on the two QPs is checked once for each change of either.
Step Connection::deliver(Work work, LocalBytes& data, engine::EpochGuard& epoch) {
  const engine::Process* process = peers_.find(peers_process_);
  if (process == nullptr || !process->alive() || found_at_revision_ != qp_.revision.load(std::memory_order_relaxed))
      [[unlikely]] {
    if (const auto step = find_peer()) return *step;
  }
  if (!epoch.enter(*at_peer_, peer_id(),
                   work.info().remote_right != 0 ? std::optional{work.wqe.remote.rkey} : std::nullopt)) [[unlikely]]
    return Step::delayed();
  if (!is_as_last_checked()) [[unlikely]] {
    if (const auto step = check_peer()) return *step;
    if (peer_.audited && !is_heard(work.wqe)) return Step::delayed();
  }
  if (has_many_targets_) [[unlikely]]
    return qp_.type == engine::kDci ? deliver_to_dct(work, data) : deliver_to_srq(work, data);
  return submit(
      {at_peer_->process(), peer_, *at_peer_, peer_.own_inbox, peer_.pd, arriving_, true, &waiter_, late_copy_}, work,
      data);
}

bool Connection::is_as_last_checked() const {
  return checked_ && engine::can_receive(peer_.shared->state) && peer_.is_current() &&
         (peer_.shared->expected_psn.load(std::memory_order_relaxed) == next_psn || !shares_psn_);
}

std::optional<Step> Connection::find_peer() {
  const uint32_t revision = qp_.revision;
  if (!qp_.route.is_local() || qp_.unplugged) return lost(qp_.unplugged ? own_port_is_down() : leads_nowhere(qp_));
  const engine::Contact contact = peers_.reach(peer_qpn().peer_id());
  if (contact.process == nullptr)
    return contact.pending ? Step::delayed() : lost(no_process(peer_qpn(), contact, next_psn != Psn{qp_.attr.sq_psn}));
  peers_process_ = contact.process->id();
  at_peer_ = &contact.process->initiator(own_.shard());
  found_at_revision_ = revision;
  checked_ = false;
  peer_ = {};
  announcer_ = {};
  return std::nullopt;
}

std::optional<Step> Connection::check_peer() {
  checked_ = false;
  const engine::Process& process = at_peer_->process();
  const auto [arrival, cause] =
      engine::check_arrival(process, peer_, peer_id(), type_of_peer(qp_.type), qp_.route.to, qp_.pkey);
  if (arrival != engine::Arrival::Kind::kArrives)
    return arrival == engine::Arrival::Kind::kDelayed ? Step::delayed() : lost(cause);
  if (qp_.type == engine::kDci) {
    if (const Status status = engine::check_dc_key(peer_, qp_.dc_key); !status.ok())
      return Step::failure(IBV_WC_REM_ACCESS_ERR, status);
  } else if (const Status status = check_reverse_path(); !status.ok()) {
    return lost(status);
  }
  if (const Psn expected = peer_.shared->expected_psn; shares_psn_ && expected != next_psn) {
    return lost(reject(rule::kPsnMismatch,
                       "this request has PSN {:#x} (from sq_psn), QP {:#x} expects {:#x} (from its rq_psn)",
                       next_psn.raw(), peer_qpn().raw(), expected.raw()));
  }
  engine::note_first_packet(process, peer_);
  checked_ = !peer_.audited;  // Then each request comes this way, at no cost to other connections.
  return std::nullopt;
}

bool Connection::is_heard(const SendWqe& wqe) {
  return wqe.info().remote_right == 0 ||
         announcer_.is_heard(
             *at_peer_, {peer_.id, qp_.qpn, wqe.remote.rkey, wqe.remote.address, wqe.length, wqe.opcode}, next_psn);
}

Status Connection::check_reverse_path() const {
  if (peer_.dest_port != qp_.route.from) {
    return reject(rule::kPeerAddress, "QP {:#x} is connected to GID {}, not to {}", peer_qpn().raw(),
                  proto::Gid{peer_.dest_gid}.text(), qp_.route.header.source.text());
  }
  if (bool{peer_.roce_v1} != qp_.route.header.is_grh) {
    return reject(rule::kPeerAddress,
                  "source GID {} is RoCE v{}, and that of QP {:#x} is v{}\n  fix: choose RoCE v2 GIDs at both ends",
                  qp_.attr.ah_attr.grh.sgid_index, peer_.roce_v1 ? 2 : 1, peer_qpn().raw(), peer_.roce_v1 ? 1 : 2);
  }
  if (reliable() && peer_.dest_qpn != qp_.qpn)
    return reject(rule::kPeerAddress, "QP {:#x} sends its answers to QP {:#x} (its dest_qp_num)", peer_qpn().raw(),
                  peer_.dest_qpn.raw());
  return {};
}

// Each request may go to another process, so none is left in a ring.
Step Connection::deliver_to_srq(Work work, LocalBytes& data) {
  const engine::XrcTarget srq{peers_, *at_peer_, peer_, work.wqe.remote.srq};
  if (srq.initiator == nullptr) return refused(srq.refusal);
  return submit({at_peer_->process(), peer_, *srq.initiator, srq.inbox, srq.inbox.pd, arriving_}, work, data);
}

Step Connection::deliver_to_dct(Work work, LocalBytes& data) {
  return submit({at_peer_->process(), peer_, *at_peer_, peer_.own_inbox, peer_.pd, arriving_}, work, data, true);
}

Step Connection::refuse_mtu(const SendWqe& wqe) const {
  const Status cause = reject(rule::kPathMtu, "{} bytes travel in packets of {} here and of {} at QP {:#x}", wqe.length,
                              proto::mtu_bytes(qp_.attr.path_mtu), proto::mtu_bytes(peer_.mtu), peer_qpn().raw());
  if (wqe.info().fetches()) return Step::failure(IBV_WC_BAD_RESP_ERR, cause);
  return refused(engine::refuse_request(at_peer_->process(), peer_, Syndrome::kInvalidRequest, cause));
}

Step Connection::submit(const engine::Target& target, Work work, LocalBytes& data, bool is_dct) {
  const SendWqe& wqe = work.wqe;
  const ibv_mtu mtu = qp_.attr.path_mtu;
  if (mtu != peer_.mtu && work.bytes_on_wire() > proto::mtu_bytes(std::min(mtu, peer_.mtu))) [[unlikely]]
    return refuse_mtu(wqe);
  if (wqe.has(IBV_SEND_FENCE)) reads_in_flight_ = 0;
  if (work.info().needs_read_depth())
    reads_in_flight_ = std::min<uint32_t>(reads_in_flight_ + 1, std::max<uint8_t>(qp_.attr.max_rd_atomic, 1));

  const engine::Request request{
      .opcode = work.opcode,
      .solicited = wqe.has(IBV_SEND_SOLICITED),
      .length = work.length,
      .immediate = wqe.immediate,
      .rkey = wqe.remote.rkey,
      .address = wqe.remote.address,
      .operand = wqe.remote.operand,
      .swap = wqe.remote.swap,
      .source_qpn = qp_.qpn,
      .reads_in_flight = reads_in_flight_,
      .packets = work.packets,
      .is_signalled = wqe.has(IBV_SEND_SIGNALED),
      .source_lid = is_dct && qp_.route.infiniband ? engine::lid_of(qp_.route.from) : uint16_t{0}};
  const engine::Reply reply = is_dct ? engine::respond_to_one_of_many(target, request, data, qp_.qpn.block())
                                     : engine::respond(target, request, data);
  if (!engine::is_accepted(reply.syndrome)) [[unlikely]] {
    // A process that dies during a copy takes its memory along, but refuses nothing.
    return target.qp_process.alive() ? refused(reply) : lost(no_process(peer_qpn(), {}, true));
  }
  peer_.shared->expected_psn.store(next_psn + work.packets, std::memory_order_relaxed);
  if (work.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) has_unplaced_write_ = true;
  if (has_unplaced_write_ && reply.syndrome == Syndrome::kAck) [[unlikely]]
    place_writes_before(wqe);
  if (reply.syndrome != Syndrome::kProxied) [[likely]]
    return reply.syndrome == Syndrome::kAck ? Step::success() : Step::in_ring();
  proxied_.begin(target.initiator);
  return Step::delayed();
}

void Connection::place_writes_before(const SendWqe& wqe) noexcept {
  if (wqe.has(IBV_SEND_SIGNALED) && std::exchange(has_unplaced_write_, false) && peers_.find(peers_process_) != nullptr)
    ring().settle();
}

Step Connection::collect_atomic(const SendWqe& wqe, LocalBytes& data) {
  using enum engine::PendingAtomic::Outcome;
  uint64_t found = 0;
  const auto outcome = proxied_.collect(found);
  if (outcome == kWaiting) return Step::delayed();
  if (outcome == kRefused)
    return Step::failure(IBV_WC_REM_ACCESS_ERR, engine::proxied_atomic_refusal(wqe.remote.address, wqe.remote.rkey));
  if (outcome == kOwnerGone) return lost(no_process(peer_qpn(), {}, true));
  if (wqe.info().fetches()) data.put(found);
  return data.is_gone() ? Step::failure(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone()) : Step::success();
}

void Connection::fail_peer(ibv_wc_status status) noexcept {
  engine::Process* process = qp_.route.is_local() ? peers_.reach(peer_qpn().peer_id()).process : nullptr;
  if (process == nullptr) return;
  engine::EpochGuard epoch;
  static_cast<void>(epoch.enter(process->initiator(own_.shard()), peer_id()));  // This touches no page that could move.
  engine::QpView peer{};
  if (peer.read(*process, peer_id()) != shm::Reading::kSound || peer.dest_qpn != qp_.qpn) return;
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
  if (reply.syndrome == Syndrome::kLocalMemoryGone) return Step::failure(IBV_WC_LOC_PROT_ERR, reply.cause);
  if (!reliable() && reply.syndrome != Syndrome::kBusy)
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
