#include "transport/roce/connections.h"

#include "engine/loopback.h"
#include "engine/multicast.h"
#include "inspect/fault/injector.h"

namespace uroce::roce {
namespace {

using proto::Packet;

constexpr uint8_t kCongestionExperienced = 3;
constexpr uint8_t kBackwardCongestion = 0x40;
constexpr size_t kCnpPayloadBytes = 16;
constexpr std::chrono::microseconds kBetweenCnps{50};
constexpr uint16_t kVlanIdMask = 0xfff;

bool comes_along(const engine::Route& route, const proto::NetworkHeader& header) {
  return header.source == route.header.destination && header.destination == route.header.source &&
         header.is_grh == route.header.is_grh;
}

bool suits(const engine::QpContext& qp, const Packet& packet) {
  if (packet.info().kind == proto::Kind::kCnp) return true;
  const ibv_qp_type other_half = packet.info().is_request() ? IBV_QPT_XRC_SEND : IBV_QPT_XRC_RECV;
  return proto::service_of(packet.opcode) == link::service_of(qp.type) && qp.type != other_half;
}

Endpoint port_at(const proto::Gid& address) {
  return engine::loopback_port_with(address).value_or(engine::kNetdevPort);
}

}  // namespace

Connections::Connections(engine::Engine& engine, Duration linger, link::Links& links, link::Counters& counters,
                         const link::Capture* capture)
    : engine_(engine), linger_(linger), links_(links), counters_(counters), capture_(capture) {}

Connections::Connection& Connections::open(engine::QpContext& qp, engine::SendQueue* queue) {
  const auto [entry, added] = connections_.try_emplace(qp.id, engine_, qp, links_);
  if (added && queue != nullptr) entry->second.requester.emplace(engine_, qp, *queue, links_);
  if (added) ++connections_to_[index_of(entry->second.peer)];
  tombstones_.erase(qp.id);
  return entry->second;
}

Connections::Connection* Connections::find(const engine::QpContext& qp) {
  const auto found = connections_.find(qp.id);
  return found == connections_.end() ? nullptr : &found->second;
}

void Connections::close(const engine::QpContext& qp, Instant now) {
  Connection* connection = find(qp);
  if (connection == nullptr) return;
  send_acks();
  connection->responder.abandon();
  std::erase(timed_, connection);
  std::erase_if(tombstones_, [&](const auto& entry) { return entry.second.until < now; });
  if (qp.type != IBV_QPT_UC && now < connection->last_request_at + linger_) {
    tombstones_[qp.id] = {qp.route, connection->responder.latest_ack(), now + linger_};
  }
  if (--connections_to_[index_of(connection->peer)] == 0) links_.close_sockets_for(connection->peer);
  connections_.erase(qp.id);
  links_.forget(qp);
}

size_t Connections::receive(Instant now) {
  now_ = now;
  if (engine_.header().paused == shm::Header::kPaused) return 0;
  const size_t count = links_.receive([this](link::Arrival& arrival) { dispatch(arrival); });
  for (Connection* connection : touched_) {
    connection->touched = false;
    connection->responder.end_batch();
    if (connection->responder.owes_ack()) owing_.push_back(connection);
    if (connection->requester) run(*connection, now);
  }
  touched_.clear();
  return count;
}

void Connections::dispatch(link::Arrival& arrival) {
  const proto::NetworkHeader header = link::as_addressed(arrival.envelope.header);
  const auto packet = proto::parse(arrival.packet.first(arrival.packet.size() - proto::kIcrcBytes));
  const QpId addressee = packet ? qp_id(port_at(header.destination).device, packet->destination) : QpId::kNone;
  if (capture_ != nullptr) record(arrival, sender_of(packet.value_or(Packet{}), addressee));
  if (!packet) {
    counters_.add(diag::Counter::kMalformed);
    return warn(diag::Origin::nowhere(),
                reject(rule::kBadPacket, "its opcode is {:#x} and it has {} bytes",
                       static_cast<unsigned>(arrival.packet[0]), arrival.packet.size()),
                "a packet from {} was dropped", header.source.text());
  }
  if (proto::service_of(packet->opcode) == proto::Service::kUd) {
    return header.destination.is_multicast() ? deliver_to_group(arrival, *packet, header)
                                             : deliver_datagram(addressee, arrival, *packet, header);
  }
  // Early and late packets are part of normal life, so they are only counted.
  const auto found = connections_.find(addressee);
  if (found == connections_.end() || !engine::can_receive(found->second.qp.state) || !suits(found->second.qp, *packet))
    return answer_for_the_dead(addressee, *packet, header);
  const engine::QpContext& qp = found->second.qp;
  if (qp.unplugged) return;
  if (!comes_along(qp.route, header) || ((arrival.vlan_tag ^ qp.route.vlan_tag) & kVlanIdMask) != 0) {
    counters_.add(diag::Counter::kWrongSource);
    return warn(diag::Origin::nowhere(),
                reject(rule::kPeerAddress, "QP {:#x} is connected to {}, with its own RoCE version and VLAN",
                       qp.qpn.raw(), qp.route.header.destination.text()),
                "a packet from {} was dropped", header.source.text());
  }
  if (!qp.pkey.admits(packet->pkey))
    return warn(diag::Origin::nowhere(),
                engine::refuse_pkey(engine_.self(), qp.route.from, qp.qpn, qp.pkey, packet->pkey),
                "a packet from {} was dropped", header.source.text());
  deliver(found->second, *packet, header);
}

PeerId Connections::sender_of(const Packet& packet, QpId addressee) const {
  if (packet.info().has(proto::kDeth)) return packet.source.peer_id();
  if (const auto found = connections_.find(addressee); found != connections_.end()) return found->second.peer;
  const auto tombstone = tombstones_.find(addressee);
  return tombstone != tombstones_.end() ? tombstone->second.ack.destination.peer_id() : PeerId::kNone;
}

// A sender on this host that writes the same file has recorded it already.
void Connections::record(const link::Arrival& arrival, PeerId sender) {
  const proto::NetworkHeader header = link::as_addressed(arrival.envelope.header);
  const bool local =
      sender != PeerId::kNone && (engine::loopback_port_with(header.source) || header.source == header.destination);
  if (!local || !has_recorded(sender)) capture_->record(arrival.envelope, arrival.vlan_tag, arrival.packet);
}

// One that has exited is as we last knew it, or else most likely shared our command line.
bool Connections::has_recorded(PeerId sender) {
  std::optional<bool>& shares = shares_capture_[index_of(sender)];
  if (engine_.peers().is_ours(sender) || capture_->is_also_written_by(sender)) {
    shares = true;
  } else if (const engine::Contact contact = engine_.peers().reach(sender);
             contact.process != nullptr || (contact.pending && !shares)) {
    shares = false;  // A process that is exiting may have let go of the file, and still be pending.
  }
  return shares.value_or(true);
}

void Connections::deliver(Connection& connection, const Packet& packet, const proto::NetworkHeader& header) {
  if (!std::exchange(connection.touched, true)) touched_.push_back(&connection);
  if (packet.info().kind == proto::Kind::kCnp) {
    counters_.add(diag::Counter::kCnpReceived);
    if (connection.requester) connection.requester->on_congestion();
    return;
  }
  if ((header.traffic_class & 3) == kCongestionExperienced && now_ >= connection.last_cnp_at + kBetweenCnps) {
    connection.last_cnp_at = now_;
    const Packet notice{.opcode = proto::opcode_for(proto::Service::kCongestion, proto::Kind::kCnp),
                        .migrated = false,
                        .congestion_bits = kBackwardCongestion,
                        .pkey = connection.qp.pkey,
                        .destination = QueueNumber{connection.qp.attr.dest_qp_num}};
    std::memset(links_.begin(connection.qp.route, notice, kCnpPayloadBytes), 0, kCnpPayloadBytes);
    links_.send(&connection.qp);
    counters_.add(diag::Counter::kCnpSent);
  }
  if (packet.info().is_request()) {
    last_request_at_ = connection.last_request_at = now_;
    connection.responder.on_request(packet);
    // One ACK for each message, so that a seed hits the same ones in every run.
    if (fault::hooks_enabled() && fault::injector().has_packet_faults()) connection.responder.send_ack();
  } else if (connection.requester) {
    connection.requester->on_response(packet, now_);
  }
}

void Connections::answer_for_the_dead(QpId qp, const Packet& packet, const proto::NetworkHeader& header) {
  const auto found = tombstones_.find(qp);
  const proto::Kind kind = packet.info().kind;
  if (found == tombstones_.end() || found->second.until < now_ || !comes_along(found->second.route, header) ||
      (kind != proto::Kind::kSend && kind != proto::Kind::kWrite) || packet.psn.ahead_of(found->second.ack.psn) > 0) {
    return counters_.add(diag::Counter::kNoQp);
  }
  if (!packet.ack_request) return;
  links_.begin(found->second.route, found->second.ack, 0);
  links_.send(nullptr);
}

void Connections::deliver_datagram(QpId qp, const link::Arrival& arrival, const Packet& packet,
                                   const proto::NetworkHeader& header) {
  engine::Initiator& own = engine_.self().initiator(engine::kWireShard);
  engine::EpochGuard epoch;
  static_cast<void>(epoch.enter(own, qp));  // A move of pages waits for it, or holds up its stores.
  auto [outcome, status] = engine::check_arrival(engine_.self(), last_datagram_qp_, qp, IBV_QPT_UD,
                                                 port_at(header.destination), packet.pkey);
  if (outcome == engine::Arrival::Kind::kArrives) {
    auto header_bytes = proto::encode(header, arrival.packet.size(), arrival.envelope.ip_id);
    const std::array pieces{mem::Piece{header_bytes.data(), header_bytes.size()},
                            mem::Piece{const_cast<std::byte*>(packet.payload.data()), packet.payload.size()}};
    mem::LocalBytes data{pieces.data()};
    const engine::Datagram datagram{
        packet.qkey,
        packet.source,
        packet.info().has(proto::kImm) ? uint8_t{IBV_WR_SEND_WITH_IMM} : uint8_t{IBV_WR_SEND},
        packet.solicited,
        packet.immediate,
        static_cast<uint32_t>(packet.payload.size())};
    status = engine::place_datagram(own, last_datagram_qp_, datagram, header, data);
  } else if (status.broken != &rule::kPkeyMismatch) {
    counters_.add(diag::Counter::kNoQp);
  }
  if (!status.ok()) warn(diag::Origin::nowhere(), status, "a datagram from {} was not delivered", header.source.text());
}

void Connections::deliver_to_group(const link::Arrival& arrival, const Packet& packet,
                                   const proto::NetworkHeader& header) {
  if (packet.destination != kMulticastQpn) return;
  engine::for_each_attachment(engine_.self(), nullptr, [&](const engine::Attachment& member) {
    if ((header.is_grh ? member.group : link::ip_group(member.group, header.source)) == header.destination)
      deliver_datagram(member.qp, arrival, packet, header);
  });
}

void Connections::run(Connection& connection, Instant now) {
  if (!connection.requester) return;
  roce::Requester& requester = *connection.requester;
  requester.run(now);
  next_deadline_ = std::min(next_deadline_, requester.deadline());
  if (requester.deadline() != kNever && !std::exchange(connection.timed, true)) timed_.push_back(&connection);
}

void Connections::run_timers(Instant now) {
  if (now < next_deadline_) return;
  next_deadline_ = kNever;
  std::erase_if(timed_, [&](Connection* connection) {
    run(*connection, now);
    connection->timed = connection->requester && connection->requester->deadline() != kNever;
    return !connection->timed;
  });
}

void Connections::send_acks() {
  for (Connection* connection : owing_) connection->responder.send_ack();
  owing_.clear();
}

void Connections::collect_proxied_atomics() {
  for (auto& [id, connection] : connections_) connection.responder.collect_proxied_atomic();
}

}  // namespace uroce::roce
