#include "transport/roce/datagram_responder.h"

#include "engine/multicast.h"
#include "engine/responder.h"
#include "link/inboxes.h"

namespace uroce::roce {

void DatagramResponder::on_packet(const link::Arrival& arrival, const proto::Packet& packet,
                                  const proto::NetworkHeader& header) {
  if (is_from_impostor(arrival, packet)) return;
  if (!header.destination.is_multicast())
    return deliver(qp_id(port_at(header.destination).device, packet.destination), arrival, packet, header);
  if (packet.destination != kMulticastQpn || arrival.user != OtherUser::kNone) return;
  engine::for_each_attachment(engine_.self(), nullptr, [&](const engine::Attachment& member) {
    if ((header.is_grh ? member.group : link::ip_group(member.group, header.source)) == header.destination)
      deliver(member.qp, arrival, packet, header);
  });
}

bool DatagramResponder::is_from_impostor(const link::Arrival& arrival, const proto::Packet& packet) {
  const PeerId claimed = packet.source.peer_id();
  if (arrival.user == OtherUser::kNone || users_.look_up(claimed) == arrival.user ||
      !shm::is_someone_elses(claimed, arrival.user))
    return false;
  counters_.add_shared(diag::Counter::kWrongSource);
  warn(diag::Origin::nowhere(),
       reject(rule::kPeerAddress, "it claims to be from QP {:#x}, which is another user's", packet.source.raw()),
       "a datagram from user {} was dropped", uid_of(arrival.user));
  return true;
}

void DatagramResponder::deliver(QpId qp, const link::Arrival& arrival, const proto::Packet& packet,
                                const proto::NetworkHeader& header) {
  constexpr size_t kMostWaiting = 4096;
  Message message{
      qp,
      packet.pkey,
      header,
      proto::encode(header, arrival.packet.size(), arrival.envelope.ip_id),
      {packet.qkey, packet.source,
       packet.info().has(proto::kImm) ? uint8_t{IBV_WR_SEND_WITH_IMM} : uint8_t{IBV_WR_SEND}, packet.solicited,
       packet.immediate, static_cast<uint32_t>(packet.payload.size()), arrival.by_lid, arrival.service_level}};
  place_waiting();
  const bool may_wait = waiting_.size() < kMostWaiting;
  if ((may_wait && !waiting_.empty()) || !place(message, packet.payload, may_wait))
    waiting_.emplace_back(message, std::vector(packet.payload.begin(), packet.payload.end()));
}

void DatagramResponder::place_waiting() {
  while (!waiting_.empty() && place(waiting_.front().first, waiting_.front().second, true)) waiting_.pop_front();
}

// False if it is to wait.
bool DatagramResponder::place(Message& message, std::span<const std::byte> payload, bool may_wait) {
  const proto::NetworkHeader& header = message.header;
  engine::Initiator& own = engine_.self().initiator(shard_);
  engine::EpochGuard epoch;
  static_cast<void>(epoch.enter(own, message.qp));  // A move of pages waits for it, or holds up its stores.
  auto [outcome, status] = engine::check_arrival(engine_.self(), last_qp_, message.qp, IBV_QPT_UD,
                                                 port_at(header.destination), message.pkey);
  if (outcome == engine::Arrival::Kind::kArrives) {
    const std::array pieces{mem::Piece{message.header_bytes.data(), message.header_bytes.size()},
                            mem::Piece{const_cast<std::byte*>(payload.data()), payload.size()}};
    mem::LocalBytes data{pieces.data()};
    const engine::Reply reply = engine::place_datagram(own, last_qp_, message.datagram, header, data);
    if (reply.syndrome == engine::Syndrome::kBusy && may_wait) return false;
    status = reply.cause;
  } else if (status.broken != &rule::kPkeyMismatch) {
    counters_.add_shared(diag::Counter::kNoQp);
  }
  if (!status.ok()) warn(diag::Origin::nowhere(), status, "a datagram from {} was not delivered", header.source.text());
  return true;
}

}  // namespace uroce::roce
