#include "transport/srd/service.h"

#include "transport/srd/requester.h"

namespace uroce::srd {

Service::Service(engine::Engine& engine, roce::Wire& wire) : engine_(engine), wire_(wire) {
  wire.hand_srd_packets_to([this](auto&&... arguments) { on_packet(arguments...); });
}

void Service::on_packet(engine::Shard shard, const link::Arrival& arrival, const proto::Packet& packet,
                        const proto::NetworkHeader& header, Instant now) {
  OfShard& own = shards_.at(engine::index_of(shard));
  const engine::Route back = roce::route_back(arrival, header);
  const auto found = own.requesters.find(qp_id(back.from.device, packet.destination));
  Requester* requester = found != own.requesters.end() ? found->second : nullptr;
  if (!packet.info().is_request()) {
    if (requester != nullptr) requester->on_response(packet, back, now);
    return;
  }
  if (!own.responder) own.responder.emplace(engine_, shard, addresses_, wire_.shard_at(shard).outbox());
  if (own.responder->on_request(
          {packet, back, requester != nullptr ? &requester->qp() : nullptr, arrival.is_congested}))
    return;
  wire_.count(diag::Counter::kMalformed);
  warn(diag::Origin::nowhere(),
       reject(rule::kBadPacket, "its {} bytes are not segment {} of a message of {}", packet.payload.size(),
              packet.srd.segment, packet.length),
       "a packet from {} was dropped", header.source.text());
}

}  // namespace uroce::srd
