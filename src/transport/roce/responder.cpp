#include "transport/roce/responder.h"

#include "engine/announcer.h"
#include "engine/loopback.h"
#include "engine/xrc.h"
#include "inspect/fault/chaos.h"
#include "proto/timers.h"
#include "transport/roce/requester.h"

namespace uroce::roce {
namespace {

using engine::Reply;
using engine::Syndrome;
using mem::LocalBytes;
using proto::AethSyndrome;
using proto::Kind;
using proto::Packet;

// Nothing acknowledges a READ's responses, so the pause grows each time that they are asked for again.
constexpr Duration kShortestPause = std::chrono::microseconds{20};
constexpr Duration kLongestPause = std::chrono::milliseconds{2};
// Further requests behind a long READ are lost, and sent again.
constexpr size_t kMostWaitingRequests = 1024;

bool carries_data(Kind kind) { return kind == Kind::kSend || kind == Kind::kWrite; }

uint8_t work_opcode(const proto::PacketInfo& info) {
  switch (info.kind) {
    case Kind::kSend:
      return info.has(proto::kImm) ? IBV_WR_SEND_WITH_IMM
                                   : (info.has(proto::kIeth) ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND);
    case Kind::kWrite: return info.has(proto::kImm) ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    case Kind::kRead: return IBV_WR_RDMA_READ;
    case Kind::kCompareSwap: return IBV_WR_ATOMIC_CMP_AND_SWP;
    case Kind::kFetchAdd: return IBV_WR_ATOMIC_FETCH_AND_ADD;
    case Kind::kAtomicWrite: return kWrAtomicWrite;
    default: return kWrFlush;
  }
}

engine::Request request_of(const engine::QpContext& qp, const Packet& packet) {
  return {.opcode = work_opcode(packet.info()),
          .solicited = packet.solicited,
          .immediate = packet.info().has(proto::kIeth) ? packet.invalidated_key : packet.immediate,
          .rkey = packet.rkey,
          .address = packet.address,
          .source_qpn = QueueNumber{qp.attr.dest_qp_num},
          .source_lid = qp.type == engine::kDct && qp.route.infiniband ? engine::lid_at(qp.route.header.destination)
                                                                       : uint16_t{0}};
}

}  // namespace

// False if the packet is to be dropped.
bool Responder::refresh_view() {
  const shm::Reading reading = view_.is_current() ? shm::Reading::kSound : view_.read(engine_.self(), qp_.id);
  if (reading == shm::Reading::kGarbage)
    explain(diag::Origin::nowhere(), engine_.self().garbled("a QP"), "QP {:#x} dropped a packet", qp_.qpn.raw());
  return reading == shm::Reading::kSound;
}

// The parts of one long READ count once, as they would if a card had asked for it whole.
void Responder::count_read(const Packet& packet) {
  const bool is_read = packet.info().kind == Kind::kRead;
  if (!is_read || packet.address != read_goes_on_at_ || reads_in_batch_ == 0) ++reads_in_batch_;
  read_goes_on_at_ = is_read && packet.length == kReadPartBytes ? packet.address + packet.length : 0;
}

bool Responder::waits_behind_read(const Packet& packet) {
  if (packet.psn.ahead_of(long_read_->rest.psn) <= 0) {
    if (packet.info().kind != Kind::kRead) return true;  // The responses acknowledge it.
    long_read_.reset();  // The requester has gone back, and sends all that follows again.
    between_bursts_ = std::clamp(2 * between_bursts_, 2 * kShortestPause, kLongestPause);
    return false;
  }
  for (uint32_t index = 0; index < packet.count && long_read_->waiting.size() < kMostWaitingRequests; ++index) {
    const std::span payload = packet.payload_of(index);
    auto& [single, bytes] =
        long_read_->waiting.emplace_back(LongRead::Waiting{packet, {payload.begin(), payload.end()}});
    single.count = 1;
    single.psn = packet.psn + index;
    single.payload = bytes;
  }
  return true;
}

// For one that has been accepted before.
void Responder::answer_read(const Packet& packet, Turn turn, bool is_repeat) {
  view_.is_repeating = is_repeat;
  const Reply reply = execute(packet, turn);
  if (!reply.cause.ok()) refuse(reply, packet.psn, packet.info().name);
  view_.is_repeating = false;
}

void Responder::resume_read(Instant now) {
  if (!engine::can_receive(qp_.state)) return long_read_.reset();
  const Packet rest = long_read_->rest;
  const bool has_room = sink_.has_room_towards(qp_.route, QueueNumber{qp_.attr.dest_qp_num});
  if (engine::EpochGuard epoch; has_room && epoch.enter(own_, qp_.id) && refresh_view())
    answer_read(rest, Turn::kResumed, long_read_->is_repeat);
  if (long_read_ && long_read_->rest.length == 0) {
    const std::unique_ptr<LongRead> finished = std::move(long_read_);
    between_bursts_ /= 2;
    for (const LongRead::Waiting& request : finished->waiting) on_request(request.packet);
    end_batch();
  }
  if (long_read_)
    long_read_->resume_at = now + std::max(between_bursts_, has_room ? kShortestPause : 10 * kShortestPause);
}

void Responder::on_request(Packet packet) {
  if (long_read_ && waits_behind_read(packet)) [[unlikely]]
    return;
  engine::EpochGuard epoch;
  if (!epoch.enter(own_, qp_.id) || !engine::can_receive(qp_.state) || !refresh_view()) return;
  engine::note_first_packet(engine_.self(), qp_);
  if (qp_.type == IBV_QPT_UC) return on_unreliable(packet);
  if (qp_.type == engine::kDct && refuses_dc_request(packet)) return;
  const int32_t ahead = packet.psn.ahead_of(expected_psn());
  if (ahead + static_cast<int32_t>(packet.count) <= 0) return on_duplicate(packet);
  if (ahead < 0) packet.skip(-ahead);
  if (proxied_) return collect_proxied_atomic();  // The requester sends it again.
  if (ahead > 0) return on_gap(packet);
  last_dropped_.reset();
  if (!carries_data(packet.info().kind)) count_read(packet);
  const Status form = check_form(packet);
  const Reply reply = form.ok() ? execute(packet, Turn::kFirst)
                                : engine::refuse_request(engine_.self(), view_, Syndrome::kInvalidRequest, form);
  if (reply.syndrome != Syndrome::kAck) refuse(reply, packet.psn, packet.info().name);
}

bool Responder::refuses_dc_request(const Packet& packet) {
  if (final_nak_ && packet.ack_request) sink_.send_headers(qp_, *final_nak_);
  if (final_nak_) return true;
  const Status status = packet.info().has(proto::kDcKey) ? engine::check_dc_key(view_, packet.dc_key) : Status{};
  if (!status.ok()) refuse({Syndrome::kAccessError, status}, expected_psn(), packet.info().name);
  return !status.ok();
}

Reply Responder::respond(const engine::Target& target, const engine::Request& request, LocalBytes& data) {
  return qp_.type == engine::kDct ? engine::respond_to_one_of_many(target, request, data, qp_.qpn.block())
                                  : engine::respond(target, request, data);
}

// Any trouble drops the message, and the next first packet starts afresh. Its receive serves the next.
void Responder::on_unreliable(const Packet& packet) {
  if (packet.info().is_first()) {
    message_.reset();
    expect(packet.psn);
  } else if (!message_) {
    return;
  }
  Status cause = packet.psn == expected_psn()
                     ? check_form(packet)
                     : reject(rule::kPsnMismatch,
                              "one of its packets was lost\n  fix: none if UC may lose messages here; else use RC");
  if (cause.ok()) {
    const Reply reply = execute(packet, Turn::kFirst);
    cause = reply.syndrome == Syndrome::kNotReady ? reject(rule::kNoReceive, "it has no receive posted") : reply.cause;
  }
  if (cause.ok()) return;
  message_.reset();
  warn(diag::Origin::nowhere(), cause, "QP {:#x} dropped a UC message", qp_.qpn.raw());
}

// One NAK for each round of packets. A PSN that does not rise begins a new round, whose first was lost again.
void Responder::on_gap(const Packet& packet) {
  late_writes_.place();
  if (!last_dropped_ || packet.psn.ahead_of(*last_dropped_) <= 0) {
    owes_ack_ = false;
    sink_.send_headers(qp_, response_packet(AethSyndrome::kSequenceError, expected_psn()));
  }
  last_dropped_ = packet.last_psn();
}

void Responder::on_duplicate(const Packet& packet) {
  const Kind kind = packet.info().kind;
  if (carries_data(kind)) {
    owes_ack_ = true;
  } else if (kind == Kind::kRead) {
    const bool was_asked_before =
        (packet.psn + proto::packets_for(packet.length, qp_.attr.path_mtu)).ahead_of(expected_psn()) <= 0;
    if (was_asked_before) answer_read(packet, Turn::kDuplicate, true);
  } else if (const auto saved = std::ranges::find(results_, packet.psn, &SavedResult::psn); saved != results_.end()) {
    answer_atomic(kind, packet.psn, saved->original);
  }
}

Status Responder::check_form(const Packet& packet) const {
  const proto::PacketInfo& info = packet.info();
  if (info.is_first() == message_.has_value() ||
      (message_ && (message_->kind != info.kind || message_->srq != packet.srq))) {
    return reject(rule::kBadPacket, "it came {} a message", message_ ? "in the middle of" : "without the start of");
  }
  const size_t size = packet.payload.size();
  if (!carries_data(info.kind)) {
    const size_t due = info.kind == Kind::kAtomicWrite ? sizeof(uint64_t) : 0;
    if (size != due || packet.length > 1U << 31)
      return reject(rule::kBadPacket, "it has {} bytes of payload and a length of {}", size, packet.length);
    const uint32_t placement = packet.flush_control & ~link::kFlushWholeRegion;
    if (info.kind == Kind::kFlush && (placement == 0 || placement > link::kFlushPlacementTypes))
      return reject(rule::kBadPacket, "its placement type is {:#x}", placement);
    return {};
  }
  const uint32_t mtu = proto::mtu_bytes(qp_.attr.path_mtu);
  if (size > mtu || (!info.is_last() && size != mtu))
    return reject(rule::kPathMtu, "it holds {} bytes, and the path MTU here is {}", size, mtu);
  const uint64_t end = size * packet.count + (message_ ? message_->placed : 0);
  const uint64_t length = info.kind == Kind::kSend ? 1U << 31 : (message_ ? message_->length : packet.length);
  if (end > length || (info.kind == Kind::kWrite && info.is_last() != (end == length))) {
    return reject(rule::kBadPacket, "it ends at byte {} of a message of {}", end, length);
  }
  return {};
}

Reply Responder::execute(const Packet& packet, Turn turn) {
  engine::Process& self = engine_.self();
  if (view_.audited && !view_.is_repeating && packet.info().kind != Kind::kSend && packet.info().is_first())
      [[unlikely]] {
    const uint8_t opcode = work_opcode(packet.info());
    const uint32_t length = engine::kOpcodes[opcode].is_atomic() ? sizeof(uint64_t) : packet.length;
    engine::hear_of(self, {qp_.id, QueueNumber{qp_.attr.dest_qp_num}, packet.rkey, packet.address, length, opcode});
  }
  const auto at = [&](engine::Initiator& initiator, const engine::InboxView& inbox, PdId pd) {
    if (arriving_at_ != initiator.process().id()) arriving_ = {};  // Its process has died.
    const engine::Target target{self, view_, initiator, inbox, pd, arriving_};
    const Kind kind = packet.info().kind;
    if (carries_data(kind)) return place(target, packet);
    late_writes_.place();
    return kind == Kind::kRead ? stream_read(target, packet, turn) : run_atomic(target, packet);
  };
  if (qp_.type != IBV_QPT_XRC_RECV) return at(own_, view_.own_inbox, view_.pd);
  const engine::XrcTarget srq{engine_.peers(), own_, view_, packet.srq};
  return srq.initiator == nullptr ? srq.refusal : at(*srq.initiator, srq.inbox, srq.inbox.pd);
}

Reply Responder::place(const engine::Target& target, const Packet& packet) {
  const proto::PacketInfo& info = packet.info();
  Message message = message_.value_or(Message{info.kind, packet.srq, packet.address, packet.rkey, packet.length, 0});
  engine::Request request = request_of(qp_, packet);
  request.length = static_cast<uint32_t>(packet.payload.size()) * packet.count;
  request.packets = packet.count;
  request.rkey = message.rkey;
  request.address = message.address + message.placed;
  request.offset = message.placed;
  request.more_follows = !info.is_last();
  if (info.kind == Kind::kWrite) request.still_to_come = message.length - message.placed - request.length;
  std::array<mem::Piece, proto::kLongestRun> pieces;
  for (uint32_t index = 0; index < packet.count; ++index)
    pieces[index] = {const_cast<std::byte*>(packet.payload_of(index).data()), packet.payload.size()};
  LocalBytes data{pieces.data()};
  const Reply reply = chaos::is_on() ? late_writes_.respond(target, request, data) : respond(target, request, data);
  if (reply.syndrome != Syndrome::kAck) return reply;
  arriving_at_ = target.initiator.process().id();
  arriving_srq_ = packet.srq;
  message.placed += request.length;
  message_ = info.is_last() ? std::nullopt : std::optional{message};
  consume(packet.count, info.is_last());
  owes_ack_ = qp_.type != IBV_QPT_UC && (owes_ack_ || packet.ack_request);
  return reply;
}

Reply Responder::stream_read(const engine::Target& target, const Packet& packet, Turn turn) {
  const uint32_t mtu = proto::mtu_bytes(qp_.attr.path_mtu);
  const uint32_t count = proto::packets_for(packet.length, qp_.attr.path_mtu);
  engine::Request request = request_of(qp_, packet);
  if (turn == Turn::kFirst) request.reads_in_flight = reads_in_batch_;
  const uint32_t burst = std::min(count, kReadPartBytes / mtu);
  Packet response;
  for (uint32_t index = 0; index < burst; ++index) {
    request.length = std::min(mtu, packet.length - index * mtu);
    request.still_to_come = packet.length - index * mtu - request.length;
    if (index <= 1 || index + 1 == count) {
      const uint8_t position = link::position_of(index, count) & (turn == Turn::kResumed ? proto::kLast : proto::kOnly);
      response = response_packet(AethSyndrome::kAck, packet.psn, Kind::kReadResponse, position);
      if (turn == Turn::kFirst) ++response.msn;
    }
    response.psn = packet.psn + index;
    const mem::Piece piece{sink_.begin(qp_.route, response, request.length), request.length};
    LocalBytes data{&piece};
    if (const Reply reply = respond(target, request, data); reply.syndrome != Syndrome::kAck) {
      refuse(reply, response.psn, packet.info().name);
      return {Syndrome::kAck, {}};  // Answered already, at the PSN where it failed.
    }
    sink_.send(&qp_);
    request.address += mtu;
  }
  if (turn == Turn::kFirst) {
    consume(count, true);
    owes_ack_ = false;  // A response acknowledges all before it.
  }
  if (burst < count && !long_read_) long_read_ = std::make_unique<LongRead>(LongRead{packet, view_.is_repeating});
  if (long_read_) {
    long_read_->rest.psn = packet.psn + burst;
    long_read_->rest.address = request.address;
    long_read_->rest.length = request.still_to_come;
  }
  return {Syndrome::kAck, {}};
}

Reply Responder::run_atomic(const engine::Target& target, const Packet& packet) {
  const Kind kind = packet.info().kind;
  engine::Request request = request_of(qp_, packet);
  request.reads_in_flight = reads_in_batch_;
  request.length = sizeof(uint64_t);
  request.operand = kind == Kind::kCompareSwap ? packet.compare : packet.swap_or_add;
  request.swap = packet.swap_or_add;
  if (kind == Kind::kAtomicWrite) std::memcpy(&request.operand, packet.payload.data(), sizeof request.operand);
  if (kind == Kind::kFlush) {
    request.length = (packet.flush_control & link::kFlushWholeRegion) != 0 ? 0 : packet.length;
    request.swap = packet.flush_control & link::kFlushPlacementTypes;
  }
  uint64_t original = 0;
  const mem::Piece piece{reinterpret_cast<std::byte*>(&original), sizeof original};
  LocalBytes data{&piece};
  const Reply reply = respond(target, request, data);
  if (reply.syndrome == Syndrome::kAck) finish_atomic(kind, original);
  if (reply.syndrome == Syndrome::kProxied) {
    proxied_.begin(target.initiator);
    proxied_request_ = packet;
  }
  return reply;
}

void Responder::collect_proxied_atomic() {
  using enum engine::PendingAtomic::Outcome;
  uint64_t original = 0;
  const auto outcome = proxied_ ? proxied_.collect(original) : kWaiting;
  if (outcome == kDone) return finish_atomic(proxied_request_.info().kind, original);
  if (outcome == kWaiting) return;
  const Status cause = engine::proxied_atomic_refusal(proxied_request_.address, proxied_request_.rkey);
  engine::fail_for_request(engine_.self(), qp_, Syndrome::kAccessError, cause, true);
  refuse({Syndrome::kAccessError, cause}, expected_psn(), proxied_request_.info().name);
}

// Saved, so that a duplicate is answered and never run twice.
void Responder::finish_atomic(Kind kind, uint64_t original) {
  const Psn psn = expected_psn();
  std::erase_if(results_, [&](const SavedResult& saved) { return saved.psn == psn; });  // From before the PSN wrapped.
  if (results_.size() >= std::max<size_t>(qp_.attr.max_dest_rd_atomic, 1)) results_.erase(results_.begin());
  results_.push_back({psn, original});
  consume(1, true);
  owes_ack_ = false;
  answer_atomic(kind, psn, original);
}

void Responder::answer_atomic(Kind kind, Psn psn, uint64_t original) {
  Packet packet =
      response_packet(AethSyndrome::kAck, psn,
                      kind == Kind::kCompareSwap || kind == Kind::kFetchAdd ? Kind::kAtomicAck : Kind::kReadResponse);
  packet.original = original;
  sink_.send_headers(qp_, packet);
}

void Responder::refuse(const Reply& reply, Psn psn, std::string_view what) {
  late_writes_.place();
  if (!view_.is_repeating) last_dropped_ = psn;
  long_read_.reset();
  AethSyndrome syndrome = AethSyndrome::kOperationError;
  switch (reply.syndrome) {
    case Syndrome::kBusy:
    case Syndrome::kProxied: return;  // As if it were lost, which spends no RNR retry.
    case Syndrome::kNotReady:
      syndrome = static_cast<AethSyndrome>(static_cast<uint8_t>(AethSyndrome::kNotReady) | qp_.attr.min_rnr_timer);
      break;
    case Syndrome::kInvalidRequest: syndrome = AethSyndrome::kInvalidRequest; break;
    case Syndrome::kAccessError: syndrome = AethSyndrome::kAccessError; break;
    default: break;
  }
  if (view_.is_repeating) {
    if (!reply.cause.ok()) send_reason(*reply.cause.broken, diag::noted_reason(), psn);
    return sink_.send_headers(qp_, response_packet(syndrome, psn));
  }
  if (!reply.cause.ok()) {
    const diag::ReasonKept reason;
    diag::note_subject(qp_.id);
    explain(diag::Origin::nowhere(), reply.cause, "QP {:#x} refused {} from {}, and {}", qp_.qpn.raw(), what,
            qp_.route.header.destination.text(), qp_.type == engine::kDct ? "goes on" : "has failed");
    if (qp_.type == engine::kDct) final_nak_ = response_packet(syndrome, psn);
    send_reason(*reply.cause.broken, reason.text(), psn);
  }
  owes_ack_ = false;  // A NAK acknowledges all before it.
  sink_.send_headers(qp_, response_packet(syndrome, psn));
}

// A NAK has no room for it.
void Responder::send_reason(const Rule& rule, std::string_view reason, Psn psn) {
  std::string text = diag::for_peer(rule, reason);
  text.resize(std::min<size_t>(text.size(), proto::mtu_bytes(qp_.attr.path_mtu)));
  const Packet packet{.opcode = proto::kReasonOpcode,
                      .pkey = qp_.pkey,
                      .destination = QueueNumber{qp_.attr.dest_qp_num},
                      .psn = psn,
                      .source = qp_.qpn};
  std::memcpy(sink_.begin(qp_.route, packet, text.size()), text.data(), text.size());
  sink_.send(&qp_);
}

void Responder::consume(uint32_t packets, bool ends_message) {
  expect(expected_psn() + packets);
  if (ends_message) ++msn_;
}

Packet Responder::response_packet(AethSyndrome syndrome, Psn psn, Kind kind, uint8_t position) const {
  Packet packet = link::packet_to_peer(qp_, kind, psn, position);
  packet.syndrome = syndrome;
  packet.msn = msn_;
  return packet;
}

void Responder::send_ack() {
  late_writes_.place();
  if (!long_read_ && std::exchange(owes_ack_, false)) sink_.send_headers(qp_, latest_ack());
}

void Responder::abandon() {
  proxied_.abandon();
  long_read_.reset();
  message_.reset();
  const engine::ClaimedReceive receive = std::exchange(arriving_, {});
  if (!receive) return;
  const uint8_t status = qp_.type == engine::kDct ? IBV_WC_REM_ABORT_ERR : IBV_WC_WR_FLUSH_ERR;
  if (qp_.type != IBV_QPT_XRC_RECV)
    return engine::flush_receive(engine_.self(), view_.own_inbox, receive, qp_.id, status);
  engine::EpochGuard epoch;
  static_cast<void>(epoch.enter(own_, qp_.id));  // This touches no page that could move.
  if (!refresh_view()) return;
  const engine::XrcTarget srq{engine_.peers(), own_, view_, arriving_srq_};
  if (srq.initiator != nullptr && srq.initiator->process().id() == arriving_at_)
    engine::flush_receive(srq.initiator->process(), srq.inbox, receive, qp_.id);
}

}  // namespace uroce::roce
