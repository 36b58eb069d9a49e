#include "transport/srd/wire_responder.h"

#include "engine/announcer.h"
#include "transport/srd/segments.h"

namespace uroce::srd {
namespace {

using proto::Kind;
using proto::Packet;

constexpr uint8_t kCongested = 0x40;
constexpr size_t kBytesOfEntry = 128;
constexpr size_t kBytesOfGeneration = 16 << 20;

uint8_t work_opcode(const Packet& packet) {
  const bool has_immediate = (packet.opcode & 1) != 0;
  if (packet.info().kind == Kind::kRead) return IBV_WR_RDMA_READ;
  if (packet.info().kind == Kind::kWrite) return has_immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
  return has_immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
}

uint32_t segments_of(const Packet& packet) { return segments_in(packet.length, packet.srd.segment_bytes); }

bool makes_sense(const Packet& packet) {
  constexpr uint32_t kLeast = proto::mtu_bytes(IBV_MTU_256) - proto::kSrdExtraHeaderBytes;
  constexpr uint32_t kMost = proto::mtu_bytes(IBV_MTU_4096) - proto::kSrdExtraHeaderBytes;
  const proto::SrdHeader& srd = packet.srd;
  if (srd.segment_bytes < kLeast || srd.segment_bytes > kMost || srd.segment >= segments_of(packet)) return false;
  if (packet.info().kind == Kind::kRead) {
    const uint32_t asked = be32toh(packet.immediate);
    return packet.payload.empty() && asked != 0 &&
           asked <= std::min(kMostSegmentsAsked, segments_of(packet) - srd.segment);
  }
  return packet.payload.size() == bytes_in_segment(packet.length, srd.segment_bytes, srd.segment) &&
         (packet.info().kind == Kind::kWrite || packet.length <= UINT16_MAX);
}

std::string reason_for(const Answer& answer) {
  return answer.cause.ok() ? "" : diag::for_peer(*answer.cause.broken, diag::noted_reason());
}

// For one segment of a READ or WRITE.
engine::Request request_for(const Packet& packet, uint32_t segment) {
  const uint32_t offset = segment * packet.srd.segment_bytes;
  const uint32_t length = bytes_in_segment(packet.length, packet.srd.segment_bytes, segment);
  const uint32_t to_come = packet.length - offset - length;
  const uint8_t opcode = work_opcode(packet);
  return {.opcode = opcode == IBV_WR_RDMA_WRITE_WITH_IMM && to_come != 0 ? uint8_t{IBV_WR_RDMA_WRITE} : opcode,
          .length = length,
          .immediate = packet.immediate,
          .rkey = packet.rkey,
          .address = packet.address + offset,
          .source_qpn = packet.source,
          .offset = offset,
          .still_to_come = to_come};
}

}  // namespace

// Null if its slot has moved on.
WireResponder::Message* WireResponder::message_for(const Delivery& delivery) {
  const proto::SrdHeader& srd = delivery.packet.srd;
  const Slot slot{srd.incarnation, srd.slot, delivery.packet.source.raw(), delivery.back.user,
                  delivery.back.header.destination.bytes};
  if (recent_cost_ > kBytesOfGeneration) {
    older_ = std::exchange(recent_, {});
    recent_cost_ = 0;
  }
  const auto [place, is_new] = recent_.try_emplace(slot, Message{srd.sequence});
  Message& message = place->second;
  if (is_new) {
    if (auto older = older_.extract(slot)) message = std::move(older.mapped());
    recent_cost_ += kBytesOfEntry + message.bytes_held();
  }
  if (srd.sequence < message.sequence) return nullptr;
  if (srd.sequence > message.sequence) {
    recent_cost_ -= message.bytes_held();
    message = {srd.sequence};
  }
  return &message;
}

bool WireResponder::on_request(const Delivery& delivery) {
  const Packet& packet = delivery.packet;
  if (!makes_sense(packet)) return false;
  if (engine_.is_unplugged(delivery.back.from)) return true;
  if (packet.info().kind == Kind::kRead) return serve_read(delivery), true;
  Message* message = message_for(delivery);
  if (message == nullptr || (message->turned_away && packet.psn.ahead_of(*message->turned_away) <= 0)) return true;
  Answer answer{Answer::Kind::kFinal, message->status};
  if (message->status == EfaStatus::kOk && packet.srd.segment == message->taken) {
    answer = take(delivery, *message);
    if (answer.kind != Answer::Kind::kFinal) {
      message->turned_away = packet.psn;
    } else {
      message->status = answer.status;
      message->reason = reason_for(answer);
      recent_cost_ += message->reason.size();
      message->taken += answer.status == EfaStatus::kOk ? 1 : 0;
      if (message->status != EfaStatus::kOk || message->taken == segments_of(packet))
        recent_cost_ -= std::exchange(message->start, {}).size();
    }
  }
  if (packet.ack_request || !answer.cause.ok()) acknowledge(delivery, message->taken, answer, message->reason);
  return true;
}

Answer WireResponder::take(const Delivery& delivery, Message& message) {
  const Packet& packet = delivery.packet;
  mem::Piece bytes{const_cast<std::byte*>(packet.payload.data()), packet.payload.size()};
  if (packet.info().kind == Kind::kWrite) return carry_out(delivery, request_for(packet, packet.srd.segment), bytes);
  if (segments_of(packet) > 1) {
    recent_cost_ += packet.length - message.start.size();
    message.start.resize(packet.length);
    std::ranges::copy(packet.payload, message.start.begin() + ptrdiff_t{packet.srd.segment} * packet.srd.segment_bytes);
    if (packet.srd.segment + 1 < segments_of(packet)) return Answer::success();
    bytes = {message.start.data(), message.start.size()};
  }
  return carry_out(delivery,
                   {.opcode = work_opcode(packet),
                    .length = packet.length,
                    .immediate = packet.immediate,
                    .source_qpn = packet.source,
                    .packets = segments_of(packet)},
                   bytes);
}

// Reading again does no harm, so nothing is remembered of a READ.
void WireResponder::serve_read(const Delivery& delivery) {
  const Packet& packet = delivery.packet;
  Packet response = proto::srd_ack_for(packet, EfaStatus::kOk, 0);
  response.opcode = proto::kSrdReadResponseOpcode;
  const uint32_t end = packet.srd.segment + be32toh(packet.immediate);
  for (uint32_t segment = packet.srd.segment; segment < end; ++segment) {
    const engine::Request request = request_for(packet, segment);
    response.srd.segment = segment;
    response.ack_request = segment + 1 == end;  // No more will come for this PSN.
    const Answer answer =
        carry_out(delivery, request, {sink_.begin(delivery.back, response, request.length), request.length});
    if (answer.kind != Answer::Kind::kFinal || answer.status != EfaStatus::kOk)
      return acknowledge(delivery, 0, answer, reason_for(answer));
    sink_.send(delivery.qp);
  }
}

Answer WireResponder::carry_out(const Delivery& delivery, engine::Request request, mem::Piece bytes) {
  const Packet& packet = delivery.packet;
  const engine::Process& self = engine_.self();
  engine::Initiator& own = engine_.self().initiator(shard_);
  const QpId id = qp_id(delivery.back.from.device, packet.destination);
  engine::EpochGuard epoch;
  static_cast<void>(epoch.enter(own, id));  // A move of pages waits for it, or holds up its stores.
  const bool is_ud = (packet.opcode & ~1) == proto::kSrdUdSendOpcode;
  if (const auto refusal =
          check_arrival(self, qp_, delivery.back.from, packet.destination, is_ud ? IBV_QPT_UD : engine::kSrd))
    return *refusal;
  if (qp_.audited && request.info().remote_right != 0 && request.offset == 0) [[unlikely]]
    engine::hear_of(self, {id, packet.source, packet.rkey, packet.address, packet.length, request.opcode});
  const Origin origin{packet.qkey,
                      addresses_.identify(qp_.pd, {delivery.back.header.destination, delivery.back.header.source}),
                      packet.solicited, qp_block(self.peer_id(), engine::index_of(shard_))};
  mem::LocalBytes data{&bytes};
  const Answer answer = respond(own, qp_, origin, request, data, nullptr);
  if (answer.status == EfaStatus::kBusy) self.signal(id);
  return answer;
}

void WireResponder::acknowledge(const Delivery& delivery, uint32_t segments, Answer answer, std::string_view reason) {
  if (answer.kind == Answer::Kind::kUnanswered) return;
  const EfaStatus wait = answer.kind == Answer::Kind::kNotReady ? EfaStatus::kRemoteNotReady : EfaStatus::kBusy;
  Packet ack =
      proto::srd_ack_for(delivery.packet, answer.kind == Answer::Kind::kFinal ? answer.status : wait, segments);
  ack.congestion_bits = delivery.is_congested ? kCongested : 0;
  reason = reason.substr(0, delivery.packet.srd.segment_bytes);
  std::memcpy(sink_.begin(delivery.back, ack, reason.size()), reason.data(), reason.size());
  sink_.send(delivery.qp);
}

}  // namespace uroce::srd
