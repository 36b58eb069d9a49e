#include "transport/roce/requester.h"

#include "engine/gather.h"
#include "proto/timers.h"

namespace uroce::roce {
namespace {

using namespace std::chrono_literals;
using engine::Operation;
using engine::SendWqe;
using proto::AethSyndrome;
using proto::Kind;
using Action = engine::RetryPolicy::Action;

Kind kind_of(Operation operation) {
  switch (operation) {
    case Operation::kSend: return Kind::kSend;
    case Operation::kWrite: return Kind::kWrite;
    case Operation::kRead: return Kind::kRead;
    case Operation::kCompareSwap: return Kind::kCompareSwap;
    case Operation::kFetchAdd: return Kind::kFetchAdd;
    case Operation::kAtomicWrite: return Kind::kAtomicWrite;
    default: return Kind::kFlush;
  }
}

proto::Packet request_packet(const engine::QpContext& qp, const SendWqe& entry, Psn psn, uint8_t position) {
  const engine::OpcodeInfo& info = entry.info();
  proto::Packet packet =
      link::packet_to_peer(qp, kind_of(info.operation), psn, position,
                           (info.immediate ? proto::kImm : 0) | (info.invalidates ? proto::kIeth : 0));
  packet.srq = entry.remote.srq;
  packet.address = entry.remote.address;
  packet.rkey = entry.remote.rkey;
  packet.length = entry.length;
  packet.immediate = packet.invalidated_key = entry.immediate;
  return packet;
}

}  // namespace

Requester::Requester(engine::Engine& engine, engine::QpContext& qp, engine::SendQueue& queue, link::PacketSink& sink)
    : engine_(engine),
      own_(engine.self().initiator(engine::kWireShard)),
      qp_(qp),
      queue_(queue),
      sink_(sink),
      window_(mtu()),
      retries_(qp.attr, engine.options().early_resend) {
  start_at(Psn{0});
}

uint32_t Requester::mtu() const { return proto::mtu_bytes(qp_.attr.path_mtu); }

uint32_t Requester::packets_of(const SendWqe& entry) const {
  return entry.info().operation == Operation::kFlush ? 1 : proto::packets_for(entry.length, qp_.attr.path_mtu);
}

void Requester::start_at(Psn psn) {
  front_psn_ = unacknowledged_ = high_water_ = psn;
  cursor_ = {0, psn, psn};
  begun_ = 0;
  awaited_.clear();
  retries_.reset();
  went_back_ = false;
}

void Requester::stop() {
  local_.abandon();
  start_at(high_water_);
}

void Requester::run(Instant now) {
  const auto sending = [&] { return qp_.state == IBV_QPS_RTS || qp_.state == IBV_QPS_SQD; };
  if (sending()) check_timers(now);
  if (sending() && !retries_.is_paused()) transmit(now);
  if (sending()) return;
  stop();
  while (qp_.state >= IBV_QPS_SQE && queue_.unfinished() != 0) queue_.finish_front(IBV_WC_WR_FLUSH_ERR);
}

const char* Requester::what_is_known() const {
  if (qp_.unplugged) return "this QP's own port is down";
  return unacknowledged_ == Psn{qp_.attr.sq_psn} ? "it has never acknowledged anything" : "it answered earlier";
}

// A packet that the responder must refuse in that way. Its answer is not waited for.
void Requester::provoke_refusal(ibv_wc_status status) {
  constexpr uint32_t kBytes = 4;
  proto::Packet packet = link::packet_to_peer(qp_, Kind::kWrite, cursor_.psn,
                                              status == IBV_WC_REM_ACCESS_ERR ? proto::kOnly : proto::kLast);
  packet.length = kBytes;
  std::fill_n(sink_.begin(qp_.route, packet, kBytes), kBytes, std::byte{});
  sink_.send(&qp_);
}

void Requester::check_timers(Instant now) {
  const Action action = retries_.on_timer(now);
  if (action == Action::kWait) return;
  if (action == Action::kGiveUp) {
    return fail(IBV_WC_RETRY_EXC_ERR,
                reject(rule::kNoAnswer, "{} tries got no answer from QP {:#x} at {}; {}", retries_.timeouts(),
                       qp_.attr.dest_qp_num, qp_.route.header.destination.text(), what_is_known()));
  }
  window_.on_congestion(in_flight());
  go_back();
}

void Requester::transmit(Instant now) {
  while (cursor_.entry < queue_.unfinished() && in_flight() < window_.packets()) {
    SendWqe& entry = queue_.behind_front(cursor_.entry);
    if (cursor_.entry == begun_ && !may_start(entry)) break;
    const engine::OpcodeInfo& info = entry.info();
    if (!(info.is_local() ? run_locally(entry, now) : (info.carries_data() ? send_data(entry) : send_request(entry))))
      break;
    if (!reliable()) advance(cursor_.psn, now);
  }
  if (in_flight() != 0) retries_.on_sent(now);
}

bool Requester::may_start(const SendWqe& entry) const {
  return qp_.state == IBV_QPS_RTS && (!entry.has(IBV_SEND_FENCE) || awaited_.empty());
}

// Only at the front, so that completions stay in order and it is never done twice.
bool Requester::run_locally(const SendWqe& entry, Instant now) {
  if (cursor_.entry != 0) return false;
  const auto result = local_.attempt(engine_, qp_, entry);
  if (!result) {
    retries_.pause_until(now + 1ms);
  } else if (result->status != IBV_WC_SUCCESS) {
    if (entry.opcode == engine::kWrDecided && (entry.flags & engine::kRefusedByPeer) != 0)
      provoke_refusal(result->status);
    fail(result->status, result->cause);
  } else {
    queue_.finish_front(IBV_WC_SUCCESS);
  }
  return result && result->status == IBV_WC_SUCCESS;
}

bool Requester::send_data(SendWqe& entry) {
  engine::Pieces pieces;
  if (const Status status = engine::gather(own_, qp_, entry, pieces.data()); !status.ok()) {
    if (cursor_.entry == 0) fail(IBV_WC_LOC_PROT_ERR, status);  // Else once the requests before it are done.
    return false;
  }
  const uint32_t count = packets_of(entry);
  uint32_t index = cursor_.psn.ahead_of(cursor_.entry_psn);
  mem::LocalBytes data = engine::bytes_of(entry, pieces.data());
  data.skip(size_t{index} * mtu());
  do {
    proto::Packet packet = request_packet(qp_, entry, cursor_.psn, link::position_of(index, count));
    const bool last = index + 1 == count;
    packet.solicited =
        last && entry.has(IBV_SEND_SOLICITED) && (entry.info().operation == Operation::kSend || entry.info().immediate);
    // Often enough that the window never runs dry while an ACK is on its way.
    packet.ack_request =
        reliable() && (last || ++since_ack_request_ * 2 >= window_.packets() || in_flight() + 1 >= window_.packets());
    if (packet.ack_request) since_ack_request_ = 0;
    const uint32_t size = std::min(mtu(), entry.length - index * mtu());
    data.copy_out(sink_.begin(qp_.route, packet, size), size);
    if (data.is_gone()) [[unlikely]] {
      if (cursor_.entry == 0) fail(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone());
      return false;
    }
    sink_.send(&qp_);
    note_sent(entry, 1);
  } while (++index < count && in_flight() < window_.packets());
  return true;
}

bool Requester::send_request(const SendWqe& entry) {
  if (awaited_.size() >= std::max<size_t>(qp_.attr.max_rd_atomic, 1)) return false;
  proto::Packet packet = request_packet(qp_, entry, cursor_.psn, proto::kOnly);
  packet.ack_request = true;
  uint32_t packets = 1;
  const Operation operation = entry.info().operation;
  if (operation == Operation::kRead) {
    // A repeat ends where the first request did, which is what the responder remembers.
    const uint32_t offset = cursor_.psn.ahead_of(cursor_.entry_psn) * mtu();
    packet.address += offset;
    packet.length = std::min<uint64_t>(round_down(offset, kReadPartBytes) + kReadPartBytes, entry.length) - offset;
    packets = proto::packets_for(packet.length, qp_.attr.path_mtu);
  }
  packet.swap_or_add = operation == Operation::kFetchAdd ? entry.remote.operand : entry.remote.swap;
  packet.compare = operation == Operation::kFetchAdd ? 0 : entry.remote.operand;
  packet.flush_control = link::kFlushGlobal | (entry.length == 0 ? link::kFlushWholeRegion : 0);
  const size_t payload_bytes = operation == Operation::kAtomicWrite ? sizeof(uint64_t) : 0;
  std::memcpy(sink_.begin(qp_.route, packet, payload_bytes), &entry.remote.operand, payload_bytes);
  sink_.send(&qp_);
  note_sent(entry, packets);
  awaited_.push_back(cursor_.psn);
  return true;
}

void Requester::note_sent(const SendWqe& entry, uint32_t packets) {
  if (cursor_.psn.ahead_of(high_water_) < 0) queue_.counters().add(diag::Counter::kResent);
  begun_ = std::max(begun_, cursor_.entry + 1);
  cursor_.psn = cursor_.psn + packets;
  if (cursor_.psn.ahead_of(high_water_) > 0) high_water_ = cursor_.psn;
  if (cursor_.psn == cursor_.entry_psn + packets_of(entry)) cursor_ = {cursor_.entry + 1, cursor_.psn, cursor_.psn};
}

void Requester::on_response(const proto::Packet& packet, Instant now) {
  const bool outstanding = packet.psn.ahead_of(unacknowledged_) >= 0 && packet.psn.ahead_of(high_water_) < 0;
  if (!outstanding || (qp_.state != IBV_QPS_RTS && qp_.state != IBV_QPS_SQD)) return;
  if (packet.info().kind != Kind::kAck) return on_data(packet, now);
  if (!proto::is_ack(packet.syndrome)) return on_nak(packet, now);
  if (!acknowledge_before(packet.psn + 1, now)) recover_from_gap();
}

void Requester::on_nak(const proto::Packet& packet, Instant now) {
  const bool nothing_missing = acknowledge_before(packet.psn, now);
  if (proto::is_not_ready(packet.syndrome)) {
    const Action action = retries_.on_not_ready(now, static_cast<uint8_t>(packet.syndrome) & 0x1f);
    if (action == Action::kWait) return;
    queue_.counters().add(diag::Counter::kNotReady);
    if (retries_.should_complain(now)) engine::warn_of_endless_wait(qp_, queue_.front());
    if (action == Action::kGiveUp && nothing_missing)
      return fail(IBV_WC_RNR_RETRY_EXC_ERR, engine::out_of_rnr_retries(qp_));
    return go_back();
  }
  const auto fail_remotely = [&](ibv_wc_status status, const char* what) {
    // The responder has stopped, so a response that was lost before this one will never come.
    if (!nothing_missing)
      return fail(IBV_WC_RETRY_EXC_ERR, reject(rule::kNoAnswer, "its response was lost, and QP {:#x} has failed since",
                                               qp_.attr.dest_qp_num));
    fail(status, reject(rule::kRemoteError, "QP {:#x} at {} answered with {}", qp_.attr.dest_qp_num,
                        qp_.route.header.destination.text(), what));
  };
  switch (packet.syndrome) {
    case AethSyndrome::kSequenceError: went_back_ = false; return recover_from_gap();
    case AethSyndrome::kInvalidRequest: return fail_remotely(IBV_WC_REM_INV_REQ_ERR, "an invalid-request NAK");
    case AethSyndrome::kAccessError: return fail_remotely(IBV_WC_REM_ACCESS_ERR, "a remote-access NAK");
    case AethSyndrome::kOperationError: return fail_remotely(IBV_WC_REM_OP_ERR, "an operational-error NAK");
    default: return;
  }
}

void Requester::on_data(const proto::Packet& packet, Instant now) {
  if (!acknowledge_before(packet.psn, now)) return recover_from_gap();
  SendWqe& entry = queue_.front();
  const engine::OpcodeInfo& info = entry.info();
  const uint32_t offset = packet.psn.ahead_of(front_psn_) * mtu();
  const uint32_t expected = info.operation == Operation::kRead ? std::min(mtu(), entry.length - offset) : 0;
  if (!info.needs_read_depth() || (packet.info().kind == Kind::kAtomicAck) != info.is_atomic()) {
    return fail(IBV_WC_BAD_RESP_ERR, reject(rule::kBadPacket, "it was answered with {}", packet.info().name));
  }
  if (packet.payload.size() != expected) {
    return fail(IBV_WC_BAD_RESP_ERR,
                reject(rule::kPathMtu, "a response holds {} bytes where {} were due", packet.payload.size(), expected));
  }
  if (info.fetches()) {
    engine::Pieces pieces;
    if (const Status status = engine::gather(own_, qp_, entry, pieces.data()); !status.ok())
      return fail(IBV_WC_LOC_PROT_ERR, status);
    mem::LocalBytes data = engine::bytes_of(entry, pieces.data());
    data.skip(offset);
    info.is_atomic() ? data.put(packet.original) : data.copy_in(packet.payload.data(), expected);
    if (data.is_gone()) return fail(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone());
  }
  advance(packet.psn + 1, now);
}

// False if it stops short, at a READ or atomic whose response has not come.
bool Requester::acknowledge_before(Psn psn, Instant now) {
  while (psn != unacknowledged_) {
    if (queue_.front().info().needs_read_depth()) return false;
    const Psn front_end = front_psn_ + packets_of(queue_.front());
    advance(psn.ahead_of(front_end) < 0 ? psn : front_end, now);
  }
  return true;
}

// `psn` is within the front entry, or its end.
void Requester::advance(Psn psn, Instant now) {
  if (psn == unacknowledged_) return;
  window_.on_acknowledged(psn.ahead_of(unacknowledged_));
  unacknowledged_ = psn;
  if (cursor_.psn.ahead_of(psn) < 0) cursor_.psn = psn;  // We went back further than was needed.
  if (!awaited_.empty() && awaited_.front() == psn) awaited_.erase(awaited_.begin());
  went_back_ = false;
  retries_.on_progress();
  if (psn != high_water_ && !retries_.is_paused()) retries_.on_sent(now);
  if (psn != front_psn_ + packets_of(queue_.front())) return;

  front_psn_ = psn;
  cursor_ = cursor_.entry == 0 ? Cursor{0, psn, psn} : Cursor{cursor_.entry - 1, cursor_.entry_psn, cursor_.psn};
  queue_.finish_front(IBV_WC_SUCCESS);
  if (--begun_ == 0) engine::report_if_drained(engine_.self(), qp_);
}

// Every response after a gap reveals it again, so it is acted on once.
void Requester::recover_from_gap() {
  if (went_back_) return;
  window_.on_congestion(in_flight());
  go_back();
}

// The responder drops everything after a gap.
void Requester::go_back() {
  went_back_ = true;
  cursor_ = {0, front_psn_, unacknowledged_};
  awaited_.clear();
}

void Requester::fail(ibv_wc_status status, Status cause) {
  engine::fail_send(engine_.self(), qp_, queue_.front(), status, cause);
  queue_.finish_front(status);
  stop();
}

}  // namespace uroce::roce
