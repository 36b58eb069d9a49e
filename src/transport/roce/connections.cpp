#include "transport/roce/connections.h"

#include "engine/loopback.h"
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

Connections::Connections(engine::Engine& engine, engine::Initiator initiator, link::Links& links,
                         link::Counters& counters, const link::Capture* capture)
    : engine_(engine), initiator_(initiator), links_(links), counters_(counters), capture_(capture) {}

Connections::Connection& Connections::open(engine::QpContext& qp, engine::SendQueue* queue) {
  const auto [entry, added] = connections_.try_emplace(qp.qpn.index(), engine_, qp, initiator_, links_);
  if (added && queue != nullptr) entry->second.requester.emplace(engine_, qp, *queue, links_);
  if (added) ++connections_to_[index_of(entry->second.peer)];
  tombstones_.erase(qp.qpn.raw());
  return entry->second;
}

Connections::Connection* Connections::find(const engine::QpContext& qp) {
  const auto found = connections_.find(static_cast<uint16_t>(&qp - engine_.shared().qps.data()));
  return found == connections_.end() ? nullptr : &found->second;
}

void Connections::close(const engine::QpContext& qp, Instant now) {
  Connection* connection = find(qp);
  if (connection == nullptr) return;
  send_acks();
  connection->responder.abandon();
  std::erase(timed_, connection);
  std::erase_if(tombstones_, [&](const auto& entry) { return entry.second.until < now; });
  if (qp.type != IBV_QPT_UC && now < connection->last_request_at + kLinger) {
    tombstones_[qp.qpn.raw()] = {qp.route, connection->responder.latest_ack(), now + kLinger};
  }
  if (--connections_to_[index_of(connection->peer)] == 0) links_.close_sockets_for(connection->peer);
  connections_.erase(qp.qpn.index());
  links_.forget(qp);
}

size_t Connections::receive(Instant now) {
  now_ = now;
  size_t count = 0;
  if (const engine::EpochGuard visit{engine_.self(), initiator_}; visit.admitted())
    count = links_.receive([this](link::Arrival& arrival) { dispatch(arrival); });
  for (Connection* connection : touched_) {
    connection->touched = false;
    if (connection->responder.owes_ack()) owing_.push_back(connection);
    if (connection->requester) run(*connection, now);
  }
  touched_.clear();
  return count;
}

void Connections::dispatch(link::Arrival& arrival) {
  const proto::NetworkHeader header = link::as_addressed(arrival.envelope.header);
  const auto packet = proto::parse(arrival.packet.first(arrival.packet.size() - proto::kIcrcBytes));
  if (capture_ != nullptr) record(arrival, sender_of(packet.value_or(Packet{})));
  if (!packet) {
    counters_.add(diag::Counter::kMalformed);
    return warn(diag::Origin::nowhere(),
                reject(rule::kBadPacket, "its opcode is {:#x} and it has {} bytes",
                       static_cast<unsigned>(arrival.packet[0]), arrival.packet.size()),
                "a packet from {} was dropped", header.source.text());
  }
  if (proto::service_of(packet->opcode) == proto::Service::kUd) {
    return header.destination.is_multicast() ? deliver_to_group(arrival, *packet, header)
                                             : deliver_datagram(packet->destination, arrival, *packet, header);
  }
  // Early and late packets are part of normal life, so they are only counted.
  engine::QpContext& qp = engine_.shared().qps[packet->destination.index()];
  Connection* connection =
      qp.qpn == packet->destination && engine::can_receive(qp.state) && suits(qp, *packet) ? find(qp) : nullptr;
  if (connection == nullptr) return answer_for_the_dead(*packet, header);
  if (qp.unplugged) return;
  if (!comes_along(qp.route, header) || ((arrival.vlan_tag ^ qp.route.vlan_tag) & kVlanIdMask) != 0) {
    counters_.add(diag::Counter::kWrongSource);
    return warn(diag::Origin::nowhere(),
                reject(rule::kPeerAddress, "QP {:#x} is connected to {}, with its own RoCE version and VLAN",
                       qp.qpn.raw(), qp.route.header.destination.text()),
                "a packet from {} was dropped", header.source.text());
  }
  if (!qp.pkey.admits(packet->pkey))
    return warn(diag::Origin::nowhere(), engine::refuse_pkey(engine_.self(), qp, packet->pkey),
                "a packet from {} was dropped", header.source.text());
  deliver(*connection, *packet, header);
}

PeerId Connections::sender_of(const Packet& packet) const {
  const engine::QpContext& qp = engine_.shared().qps[packet.destination.index()];
  return (packet.info().has(proto::kDeth) ? packet.source : QueueNumber{qp.attr.dest_qp_num}).peer_id();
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
  if (sender == engine_.self().peer_id() || capture_->is_also_written_by(sender)) {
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
    links_.send();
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

void Connections::answer_for_the_dead(const Packet& packet, const proto::NetworkHeader& header) {
  const auto found = tombstones_.find(packet.destination.raw());
  const proto::Kind kind = packet.info().kind;
  if (found == tombstones_.end() || found->second.until < now_ || !comes_along(found->second.route, header) ||
      (kind != proto::Kind::kSend && kind != proto::Kind::kWrite) || packet.psn.ahead_of(found->second.ack.psn) > 0) {
    return counters_.add(diag::Counter::kNoQp);
  }
  if (packet.ack_request) links_.send_headers(found->second.route, found->second.ack);
}

void Connections::deliver_datagram(QueueNumber qpn, const link::Arrival& arrival, const Packet& packet,
                                   const proto::NetworkHeader& header) {
  engine::QpContext& qp = engine_.shared().qps[qpn.index()];
  Status status = engine::check_arrival(engine_.self(), qpn, IBV_QPT_UD, port_at(header.destination), packet.pkey);
  if (status.ok()) {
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
    status = engine::place_datagram(engine_.self(), qp, initiator_, datagram, header, data);
  } else if (status.broken != &rule::kPkeyMismatch) {
    counters_.add(diag::Counter::kNoQp);
  }
  if (!status.ok()) warn(diag::Origin::nowhere(), status, "a datagram from {} was not delivered", header.source.text());
}

void Connections::deliver_to_group(const link::Arrival& arrival, const Packet& packet,
                                   const proto::NetworkHeader& header) {
  const engine::SharedMemory& shared = engine_.shared();
  for (const engine::MulticastGroup& group : std::span{shared.groups}.first(shared.groups_in_use)) {
    const proto::Gid address = header.is_grh ? group.gid : link::ip_group(group.gid, header.source);
    for (const QueueNumber member : group.members) {
      if (member.raw() != 0 && address == header.destination && packet.destination == kMulticastQpn)
        deliver_datagram(member, arrival, packet, header);
    }
  }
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

void Connections::attend_to_errands() {
  for (auto& [index, connection] : connections_) connection.responder.attend_to_errand();
}

}  // namespace uroce::roce
