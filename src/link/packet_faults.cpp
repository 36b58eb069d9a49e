#include "link/packet_faults.h"

#include "proto/icrc.h"
#include "proto/timers.h"

namespace uroce::link {
namespace {

constexpr std::chrono::milliseconds kWaitToBeOvertaken{1};

std::string_view operation_of(const proto::Packet& packet, bool from_qp1) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"SEND", "RDMA_WRITE", "RDMA_READ", "ATOMIC_CMP_AND_SWP", "ATOMIC_FETCH_AND_ADD",
                                       "ATOMIC_WRITE", "FLUSH", "RDMA_READ", "ACK", "ACK", "CNP"});
  return from_qp1 ? "CM" : kNames.at(static_cast<size_t>(packet.info().kind));
}

}  // namespace

PacketFaults::Fate PacketFaults::decide(const engine::QpContext* qp, const engine::Route& route,
                                        const proto::Packet& packet) {
  const uint32_t order = qp != nullptr ? qp->order : 0;
  const proto::PacketInfo& info = packet.info();
  Streams& streams = streams_[order];
  Stream& stream = info.is_request() ? streams.requests : streams.responses;
  const bool acknowledges = info.kind == proto::Kind::kAck || info.kind == proto::Kind::kCnp;
  fault::Occasion occasion{{device_names_.at(route.from.device), order, qp != nullptr ? qp->qpn : QueueNumber{0},
                            operation_of(packet, order == 0)},
                           acknowledges ? "ACK" : (info.is_request() ? "packet" : "response"),
                           0};
  occasion.numbered = order != 0 && !acknowledges;

  // How many ACKs there are depends on timing, but each message has a first one.
  const bool ends_message = info.has(proto::kAeth) && Psn{packet.msn}.ahead_of(Psn{streams.newest_msn}) > 0;
  if (ends_message) streams.newest_msn = packet.msn;
  const auto lost = stream.lost.find(packet.psn.raw());
  const bool is_srd = proto::service_of(packet.opcode) == proto::Service::kSrd;
  if (is_srd) {  // It never sends one PSN twice.
    occasion.position = ++(acknowledges ? streams.acks : stream.count);
  } else if (acknowledges) {
    occasion.repeated = !ends_message;
    occasion.position = streams.acks += ends_message ? 1 : 0;
  } else if (!stream.newest || packet.psn.ahead_of(*stream.newest) > 0) {
    // A READ request stands for all its responses, so asking again for the rest of them is nothing new.
    stream.newest = packet.psn + (info.kind == proto::Kind::kRead && qp != nullptr
                                      ? proto::packets_for(packet.length, qp->attr.path_mtu) - 1
                                      : 0);
    occasion.position = ++stream.count;
  } else if (lost != stream.lost.end()) {
    std::tie(occasion.position, occasion.attempt) = stream.lost.extract(lost).mapped();
  } else {
    occasion.repeated = true;
    occasion.position = stream.count - std::min<uint64_t>(stream.newest->ahead_of(packet.psn), stream.count - 1);
  }

  const auto hit = [&](fault::Kind kind) { return fault::injector().hit(kind, occasion); };
  Fate fate;
  fate.dropped = hit(fault::Kind::kDrop) != nullptr;
  fate.corrupted = !fate.dropped && hit(fault::Kind::kCorrupt) != nullptr;
  if (fate.dropped || fate.corrupted) {
    const bool comes_again = !acknowledges && !is_srd && proto::service_of(packet.opcode) != proto::Service::kUd &&
                             proto::service_of(packet.opcode) != proto::Service::kUc;
    if (comes_again && !occasion.repeated) stream.lost[packet.psn.raw()] = {occasion.position, occasion.attempt + 1};
    return fate;
  }
  fate.duplicated = hit(fault::Kind::kDuplicate) != nullptr;
  if (const fault::Spec* reorder = hit(fault::Kind::kReorder))
    fate.wait_to_be_overtaken = reorder->time.value_or(kWaitToBeOvertaken);
  if (const fault::Spec* delay = hit(fault::Kind::kDelay)) fate.delay = delay->time.value_or(Duration{});
  return fate;
}

// From the end, so that it still reaches its receiver.
void corrupt(proto::Envelope envelope, std::span<std::byte> packet) {
  for (size_t index = packet.size() - proto::kIcrcBytes - 1;; --index) {
    packet[index] ^= std::byte{1};
    if (!proto::is_sealed_with_some_id(envelope, packet)) return;
  }
}

}  // namespace uroce::link
