#include "transport/roce/requester.h"

#include "engine/gather.h"
#include "inspect/fault/injector.h"
#include "proto/timers.h"

namespace uroce::roce {
namespace {

using namespace std::chrono_literals;
using engine::Operation;
using engine::SendWqe;
using proto::AethSyndrome;
using proto::Kind;
using Action = engine::RetryPolicy::Action;

constexpr Duration kLongSilence = 4ms;
constexpr uint8_t kMostRepeats = 2;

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

Requester::Requester(engine::Engine& engine, engine::QpContext& qp, engine::SendQueue& queue, link::PacketSink& sink,
                     Path& path)
    : engine_(engine),
      own_(engine.self().initiator(engine::wire_shard_of(qp.qpn))),
      qp_(qp),
      queue_(queue),
      sink_(sink),
      path_(path),
      retries_(qp.attr, engine.options().early_resend) {
  start_at(Psn{0});
}

uint32_t Requester::mtu() const { return proto::mtu_bytes(qp_.attr.path_mtu); }

uint32_t Requester::packets_of(const SendWqe& entry) const {
  return entry.info().operation == Operation::kFlush ? 1 : proto::packets_for(entry.length, qp_.attr.path_mtu);
}

bool Requester::has_one_packet_to_send() const {
  if (queue_.unfinished() != cursor_.entry + 1) return false;
  const SendWqe& entry = queue_.behind_front(cursor_.entry);
  return entry.info().carries_data() && entry.length != 0 && entry.length <= mtu();
}

void Requester::start_at(Psn psn) {
  front_psn_ = unacknowledged_ = high_water_ = psn;
  cursor_ = {0, psn, psn};
  begun_ = 0;
  awaited_.clear();
  retries_.reset();
  went_back_ = is_silent_ = owes_oldest_ = false;
  repeats_ = 0;
  silent_at_ = paced_until_ = kNever;
  settle_with_path(false);
}

void Requester::stop() {
  local_.abandon();
  start_at(high_water_);
}

void Requester::run(Instant now) {
  const auto sending = [&] { return qp_.state == IBV_QPS_RTS || qp_.state == IBV_QPS_SQD; };
  if (sending()) check_timers(now);
  if (sending()) transmit(now);
  if (sending()) return;
  stop();
  while (qp_.state >= IBV_QPS_SQE && queue_.unfinished() != 0) queue_.finish_front(IBV_WC_WR_FLUSH_ERR);
}

Status Requester::out_of_retries(Instant now) const {
  constexpr std::string_view kLookAtPeer =
      "see whether the peer's process has ended or stopped, or its QP has failed or gone; if the path is only slow, "
      "raise "
      "the QP's timeout";
  const bool has_answered = unacknowledged_ != Psn{qp_.attr.sq_psn};
  std::string known = has_answered ? "it answered earlier" : "it has never acknowledged anything";
  std::string_view fix = has_answered ? kLookAtPeer : rule::kNoAnswer.fix;
  if (qp_.route.leads_to_other_user()) known = fmt::format("it is user {}'s, and {}", uid_of(qp_.route.user), known);
  if (qp_.unplugged) {
    known = "this QP's own port is down";
    fix = rule::kPortDown.fix;
  } else if (const link::IcmpError* error = path_.icmp_error(now)) {
    known = error->text();
    fix = has_answered ? kLookAtPeer
                       : "mend what that report names: the peer's process, the route, or the MTU on the way";
  } else if (const std::string faults = fault::injector().fired_packet_faults(); !faults.empty()) {
    known += fmt::format(", and packets have been hit by --fault {}", faults);
    fix = "raise the QP's timeout or retry_cnt, if the program is to survive that fault";
  }
  return reject(rule::kNoAnswer, "{} tries got no answer from QP {:#x} at {}; {}\n  {}\n  fix: {}", retries_.timeouts(),
                qp_.attr.dest_qp_num, qp_.route.header.destination.text(), known,
                engine::describe_timeout(qp_, engine_.options().min_ack_timeout), fix);
}

// It comes just before the NAK. A stranger may have written it, so it is only ever quoted.
void Requester::on_reason(const proto::Packet& packet) {
  constexpr size_t kLongestReason = 500;
  const std::string_view text{reinterpret_cast<const char*>(packet.payload.data()), packet.payload.size()};
  peers_reason_ = {packet.psn, std::string{text.substr(0, std::min(text.find('\0'), kLongestReason))}};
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
  if (now >= silent_at_) fall_silent();
  const Action action = retries_.on_timer(now);
  if (action == Action::kWait) return;
  if (action == Action::kGiveUp) return fail(IBV_WC_RETRY_EXC_ERR, out_of_retries(now));
  if (in_flight() == 0) return;
  fall_silent();
  if (retries_.timeouts() == 0 && repeats_++ < kMostRepeats) return repeat_newest();
  go_back();
  owes_oldest_ = true;
}

void Requester::fall_silent() {
  if (silent_at_ != kNever) path_.on_silence(unanswered_since_);
  silent_at_ = kNever;
  is_silent_ = true;
}

// Most silences are a peer that waits for a core, so we send as little as will tell. If anything was lost, the answer
// to the newest packet shows the gap.
void Requester::repeat_newest() {
  const Cursor after = cursor_;
  cursor_.psn = after.psn.previous();
  if (after.psn == after.entry_psn)
    cursor_.entry_psn = Psn{after.psn.raw() - packets_of(queue_.behind_front(--cursor_.entry))};
  SendWqe& entry = queue_.behind_front(cursor_.entry);
  entry.info().carries_data() ? void(send_data(entry, 1)) : send_request(entry);
  if (under_way()) cursor_ = after;
  went_back_ = false;
}

void Requester::transmit(Instant now) {
  const Psn first = cursor_.psn;
  bool is_blocked = false;
  paced_until_ = kNever;
  while (cursor_.entry < queue_.unfinished() && !retries_.is_paused()) {
    SendWqe& entry = queue_.behind_front(cursor_.entry);
    if (cursor_.entry == begun_ && !may_start(entry)) break;
    const bool has_had_trickle = reliable() && path_.is_stalled() && cursor_.psn != first;
    const uint32_t allowed = has_had_trickle ? 0 : packets_allowed(entry, now);
    is_blocked = allowed == 0;
    if (is_blocked || !send_next(entry, allowed, now)) break;
  }
  if (awaits_turn_ && cursor_.psn != first) settle_with_path(false);  // To the back of the queue.
  settle_with_path(is_blocked && reliable() && !is_silent_);
  in_flight() != 0 ? start_timers(now) : retries_.on_queued();
}

uint32_t Requester::packets_allowed(const SendWqe& entry, Instant now) {
  if (entry.info().is_local()) return 1;
  if (!reliable()) {
    const uint32_t room = path_.pacer().room(now);
    path_.probe_if_due(sink_, qp_.route, qp_.qpn, QueueNumber{qp_.attr.dest_qp_num}, now);
    if (room == 0) paced_until_ = path_.pacer().deadline();
    return (std::min(room, CongestionWindow::kFirst) + weight() - 1) / weight();
  }
  if (is_silent_) return std::exchange(owes_oldest_, false) ? 1 : 0;
  settle_with_path(awaits_turn_);
  const uint32_t room = path_.is_turn_of(qp_.id) ? path_.room() : 0;
  return (std::min(room, path_.is_stalled() ? 1 : room) + weight() - 1) / weight();
}

void Requester::settle_with_path(bool wants_turn) {
  const uint32_t counted = is_silent_ ? 0 : in_flight() * weight();
  path_.change_in_flight(std::exchange(counted_in_path_, counted), counted);
  if (std::exchange(awaits_turn_, wants_turn) != wants_turn)
    wants_turn ? path_.wait(qp_.id) : path_.stop_waiting(qp_.id);
}

// Our responder is a thread, which may have to wait for a core. One that the network cannot reach gets no more time
// than a card would.
void Requester::start_timers(Instant now) {
  const bool is_cut_off = path_.icmp_error(now) != nullptr || qp_.unplugged;
  retries_.on_sent(now, is_cut_off ? Duration{} : engine_.options().min_ack_timeout, path_.patience(now));
  if (is_silent_ || silent_at_ != kNever) return;
  unanswered_since_ = now;
  const Duration long_silence = std::max(kLongSilence, engine_.options().early_resend);
  silent_at_ = now + std::chrono::ceil<Duration>(long_silence * std::max(path_.patience(now), 1.0));
}

// False if nothing more can be sent for now.
bool Requester::send_next(SendWqe& entry, uint32_t most_packets, Instant now) {
  if (entry.info().is_local()) return run_locally(entry, now);
  if (!entry.info().carries_data()) {
    if (awaited_.size() >= std::max<size_t>(qp_.attr.max_rd_atomic, 1)) return false;
    send_request(entry);
    awaited_.push_back(cursor_.psn);
    return true;
  }
  const bool is_sent = send_data(entry, most_packets);
  if (!reliable() && in_flight() != 0) {
    path_.pacer().on_sent(in_flight() * weight_of(std::min(mtu(), entry.length)));
    advance(cursor_.psn);
  }
  return is_sent;
}

bool Requester::may_start(const SendWqe& entry) const {
  return qp_.state == IBV_QPS_RTS && (!entry.has(IBV_SEND_FENCE) || awaited_.empty());
}

// Only at the front, so that completions stay in order and it is never done twice.
bool Requester::run_locally(SendWqe& entry, Instant now) {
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

bool Requester::send_data(SendWqe& entry, uint32_t most_packets) {
  engine::Pieces pieces;
  if (const Status status = engine::gather(own_, qp_, entry, pieces.data()); !status.ok()) {
    if (cursor_.entry == 0) fail(IBV_WC_LOC_PROT_ERR, status);  // Else once the requests before it are done.
    return false;
  }
  const uint32_t count = packets_of(entry);
  uint32_t index = cursor_.psn.ahead_of(cursor_.entry_psn);
  mem::LocalBytes data = engine::bytes_of(entry, pieces.data());
  data.skip(size_t{index} * mtu());
  const uint32_t end = std::min(count, index + most_packets);
  const uint32_t between_ack_requests = path_.between_ack_requests() / weight();
  const uint32_t first = index;
  proto::Packet packet;
  for (; index < end; ++index) {
    const bool last = index + 1 == count;
    if (index <= first + 1 || last) packet = request_packet(qp_, entry, cursor_.psn, link::position_of(index, count));
    packet.psn = cursor_.entry_psn + index;
    packet.solicited =
        last && entry.has(IBV_SEND_SOLICITED) && (entry.info().operation == Operation::kSend || entry.info().immediate);
    packet.ack_request = reliable() && (index + 1 == end || ++since_ack_request_ > between_ack_requests);
    if (packet.ack_request) since_ack_request_ = 0;
    const uint32_t size = std::min(mtu(), entry.length - index * mtu());
    data.copy_out(sink_.begin(qp_.route, packet, size), size);
    if (data.is_gone()) [[unlikely]]
      break;
    sink_.send(&qp_);
  }
  if (index != first) note_sent(entry, index - first);
  if (data.is_gone() && cursor_.entry == 0) fail(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone());
  return !data.is_gone();
}

void Requester::send_request(const SendWqe& entry) {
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
  packet.flush_control =
      (entry.remote.swap & link::kFlushPlacementTypes) | (entry.length == 0 ? link::kFlushWholeRegion : 0);
  const size_t payload_bytes = operation == Operation::kAtomicWrite ? sizeof(uint64_t) : 0;
  std::memcpy(sink_.begin(qp_.route, packet, payload_bytes), &entry.remote.operand, payload_bytes);
  sink_.send(&qp_);
  note_sent(entry, packets);
}

// A READ request stands for all of its responses.
void Requester::note_sent(const SendWqe& entry, uint32_t packets) {
  const uint32_t sent_before = high_water_.ahead_of(cursor_.psn);
  if (sent_before != 0) queue_.count_resent(std::min(sent_before, entry.info().carries_data() ? packets : 1));
  begun_ = std::max(begun_, cursor_.entry + 1);
  cursor_.psn = cursor_.psn + packets;
  if (cursor_.psn.ahead_of(high_water_) > 0) high_water_ = cursor_.psn;
  if (cursor_.psn == cursor_.entry_psn + packets_of(entry)) cursor_ = {cursor_.entry + 1, cursor_.psn, cursor_.psn};
}

void Requester::on_response(const proto::Packet& packet, Instant now) {
  path_.on_heard(now);
  const bool outstanding =
      packet.last_psn().ahead_of(unacknowledged_) >= 0 && packet.last_psn().ahead_of(high_water_) < 0;
  if (!outstanding || (qp_.state != IBV_QPS_RTS && qp_.state != IBV_QPS_SQD)) return;
  if (std::exchange(is_silent_, false) && went_back_) path_.on_loss();
  owes_oldest_ = false;
  silent_at_ = kNever;
  if (packet.info().kind != Kind::kAck) return on_data(packet);
  if (!proto::is_ack(packet.syndrome)) return on_nak(packet, now);
  if (!acknowledge_before(packet.psn + 1)) recover_from_gap();
}

void Requester::on_nak(const proto::Packet& packet, Instant now) {
  const bool nothing_missing = acknowledge_before(packet.psn);
  if (proto::is_not_ready(packet.syndrome)) {
    const Action action = retries_.on_not_ready(now, static_cast<uint8_t>(packet.syndrome) & 0x1f);
    if (action == Action::kWait) return;
    queue_.count_not_ready(1);
    if (retries_.should_complain(now)) engine::warn_of_endless_wait(qp_, queue_.front());
    if (action == Action::kGiveUp && nothing_missing)
      return fail(IBV_WC_RNR_RETRY_EXC_ERR, engine::out_of_rnr_retries(qp_));
    return go_back();
  }
  const auto fail_remotely = [&](ibv_wc_status status, const char* what) {
    // The responder has stopped, so a response that was lost before this one will never come.
    if (!nothing_missing)
      return fail(IBV_WC_RETRY_EXC_ERR, reject(rule::kNoAnswer,
                                               "its response was lost, and QP {:#x} has failed since\n  fix: look at "
                                               "the peer's own error, about a later request",
                                               qp_.attr.dest_qp_num));
    const bool has_reason = peers_reason_.first == packet.psn && !peers_reason_.second.empty();
    fail(status, reject(rule::kRemoteError, "QP {:#x} at {} answered with {}{}{}", qp_.attr.dest_qp_num,
                        qp_.route.header.destination.text(), what, has_reason ? ", and says: " : ", and gave no reason",
                        has_reason ? std::string_view{peers_reason_.second} : ""));
  };
  switch (packet.syndrome) {
    case AethSyndrome::kSequenceError: went_back_ = false; return recover_from_gap();
    case AethSyndrome::kInvalidRequest: return fail_remotely(IBV_WC_REM_INV_REQ_ERR, "an invalid-request NAK");
    case AethSyndrome::kAccessError: return fail_remotely(IBV_WC_REM_ACCESS_ERR, "a remote-access NAK");
    case AethSyndrome::kOperationError: return fail_remotely(IBV_WC_REM_OP_ERR, "an operational-error NAK");
    default: return;
  }
}

void Requester::on_data(proto::Packet packet) {
  packet.skip(std::max(unacknowledged_.ahead_of(packet.psn), 0));
  if (!acknowledge_before(packet.psn)) return recover_from_gap();
  SendWqe& entry = queue_.front();
  const engine::OpcodeInfo& info = entry.info();
  if ((entry.flags & engine::kOvertakable) != 0 && info.fetches() && begun_ > 1 &&
      queue_.behind_front(1).opcode != IBV_WR_RDMA_READ) [[unlikely]] {
    // As if the response were lost. The READ is then carried out again, after what has been sent behind it.
    entry.flags &= ~engine::kOvertakable;
    engine::note_overtaking(qp_, entry, queue_.behind_front(1));
    return go_back();
  }
  const uint32_t offset = packet.psn.ahead_of(front_psn_) * mtu();
  const uint32_t expected = info.operation == Operation::kRead ? std::min(mtu(), entry.length - offset) : 0;
  if (!info.needs_read_depth() || (packet.info().kind == Kind::kAtomicAck) != info.is_atomic()) {
    return fail(IBV_WC_BAD_RESP_ERR, reject(rule::kBadPacket, "it was answered with {}", packet.info().name));
  }
  if (packet.count > 1 && uint64_t{packet.count} * expected > entry.length - offset)
    return fail(IBV_WC_BAD_RESP_ERR, reject(rule::kBadPacket, "its responses go on past its {} bytes", entry.length));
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
    if (info.is_atomic()) data.put(packet.original);
    for (uint32_t index = 0; index < packet.count; ++index) data.copy_in(packet.payload_of(index).data(), expected);
    if (data.is_gone()) return fail(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone());
  }
  advance(packet.last_psn() + 1);
}

// False if it stops short, at a READ or atomic whose response has not come.
bool Requester::acknowledge_before(Psn psn) {
  while (psn != unacknowledged_) {
    if (queue_.front().info().needs_read_depth()) return false;
    const Psn front_end = front_psn_ + packets_of(queue_.front());
    advance(psn.ahead_of(front_end) < 0 ? psn : front_end);
  }
  return true;
}

// `psn` is within the front entry, or its end.
void Requester::advance(Psn psn) {
  if (psn == unacknowledged_) return;
  if (reliable()) path_.on_acknowledged(psn.ahead_of(unacknowledged_) * weight());
  unacknowledged_ = psn;
  if (cursor_.psn.ahead_of(psn) < 0) cursor_.psn = psn;  // We went back further than was needed.
  while (!awaited_.empty() && awaited_.front().ahead_of(psn) <= 0) awaited_.erase(awaited_.begin());
  went_back_ = false;
  repeats_ = 0;
  retries_.on_progress();
  if (psn != front_psn_ + packets_of(queue_.front())) return;

  front_psn_ = psn;
  cursor_ = cursor_.entry == 0 ? Cursor{0, psn, psn} : Cursor{cursor_.entry - 1, cursor_.entry_psn, cursor_.psn};
  queue_.finish_front(IBV_WC_SUCCESS);
  if (--begun_ == 0) engine::report_if_drained(engine_.self(), qp_);
}

// Every response after a gap reveals it again, so it is acted on once.
void Requester::recover_from_gap() {
  if (went_back_) return;
  path_.on_loss();
  go_back();
}

// The responder drops everything after a gap.
void Requester::go_back() {
  went_back_ = true;
  cursor_ = {0, front_psn_, unacknowledged_};
  awaited_.clear();
}

void Requester::fail(ibv_wc_status status, Status cause) {
  queue_.finish_front(engine::fail_send(engine_.self(), qp_, queue_.front(), status, cause));
  stop();
}

}  // namespace uroce::roce
