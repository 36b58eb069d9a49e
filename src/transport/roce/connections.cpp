#include "transport/roce/connections.h"

#include "inspect/fault/injector.h"

namespace uroce::roce {
namespace {

using proto::Packet;

constexpr uint8_t kBackwardCongestion = 0x40;
constexpr size_t kCnpPayloadBytes = 16;
constexpr std::chrono::microseconds kBetweenCnps{50};
constexpr std::chrono::microseconds kLongestAckDelay{500};
constexpr uint8_t kHabitOfReplying = 4;
constexpr uint16_t kVlanIdMask = 0xfff;

bool comes_along(const engine::Route& route, const link::Arrival& arrival, const proto::NetworkHeader& header) {
  return arrival.user == route.user && header.source == route.header.destination &&
         header.destination == route.header.source && header.is_grh == route.header.is_grh;
}

bool suits(const engine::QpContext& qp, const Packet& packet) {
  if (packet.info().kind == proto::Kind::kCnp) return true;
  const ibv_qp_type other_half = packet.info().is_request() ? IBV_QPT_XRC_SEND : IBV_QPT_XRC_RECV;
  return proto::service_of(packet.opcode) == link::service_of(qp.type) && qp.type != other_half &&
         (qp.type != engine::kDci || packet.qkey == qp.dc_connection);
}

}  // namespace

Connections::Connections(engine::Engine& engine, engine::Shard shard, Duration linger, const link::Port& port,
                         link::Inboxes& inboxes, link::Outbox& outbox)
    : engine_(engine),
      shard_(shard),
      linger_(linger),
      inboxes_(inboxes),
      outbox_(outbox),
      counters_(port.counters),
      capture_(port.capture),
      on_srd_packet_(port.on_srd_packet),
      paths_(CongestionWindow::limit_for(link::socket_capacity()), engine.options().min_ack_timeout),
      datagrams_(engine, shard, port.counters) {}

Connections::Connection& Connections::open(engine::QpContext& qp, engine::SendQueue* queue) {
  const auto [entry, added] =
      connections_.try_emplace(qp.id, engine_, qp, outbox_, paths_.to(qp.route, QueueNumber{qp.attr.dest_qp_num}));
  Connection& connection = entry->second;
  if (added && queue != nullptr) connection.requester.emplace(engine_, qp, *queue, outbox_, *connection.path);
  if (added && qp.type != engine::kDci) ++connections_to_[connection.peer.block()];
  tombstones_.erase(qp.id);
  return connection;
}

void Connections::detach(Connection& connection) {
  send_acks();
  if (connection.touched) connection.responder.end_batch(), connection.responder.send_ack();
  connection.responder.abandon();
  if (connection.touched) std::erase(touched_, &connection);
  if (connection.timed) std::erase(timed_, &connection);
}

void Connections::close(Connection& connection, Instant now) {
  const engine::QpContext& qp = connection.qp;
  detach(connection);
  for (; !tombstones_until_.empty() && tombstones_until_.front().first < now; tombstones_until_.pop_front()) {
    const auto oldest = tombstones_.find(tombstones_until_.front().second);
    if (oldest != tombstones_.end() && oldest->second.until < now) tombstones_.erase(oldest);
  }
  if (qp.type != IBV_QPT_UC && now < connection.last_request_at + linger_) {
    tombstones_[qp.id] = {qp.route, connection.responder.latest_ack(), now + linger_};
    tombstones_until_.emplace_back(now + linger_, qp.id);
  }
  if (qp.type != engine::kDci) {  // That may be back in a moment.
    if (--connections_to_[connection.peer.block()] == 0) outbox_.close_sockets_for(connection.peer.block());
    outbox_.forget(qp);
  }
  const std::shared_ptr<Path> path = connection.path;
  connections_.erase(qp.id);
  give_turns(*path, now);
}

size_t Connections::receive(Instant now) {
  now_ = now;
  if (engine_.header().paused == shm::Header::kPaused) return 0;
  const size_t count = inboxes_.receive([this](link::Arrival& arrival) { dispatch(arrival); });
  for (Connection* connection : touched_) {
    connection->touched = false;
    connection->responder.end_batch();
    run(*connection, now);
  }
  touched_.clear();
  return count;
}

void Connections::dispatch(link::Arrival& arrival) {
  const proto::NetworkHeader header = link::as_addressed(arrival.envelope.header);
  const auto packet = proto::parse_run(arrival.packet, arrival.count);
  const QpId addressee = packet ? qp_id(port_at(header.destination).device, packet->destination) : QpId::kNone;
  if (capture_ != nullptr) record(arrival, sender_of(packet.value_or(Packet{}), addressee));
  if (!packet) {
    counters_.add_shared(diag::Counter::kMalformed);
    return warn(diag::Origin::nowhere(),
                reject(rule::kBadPacket, "its opcode is {:#x} and it has {} bytes",
                       static_cast<unsigned>(arrival.packet[0]), arrival.packet.size()),
                "a packet from {} was dropped", header.source.text());
  }
  if (proto::service_of(packet->opcode) == proto::Service::kUd) return datagrams_.on_packet(arrival, *packet, header);
  if (proto::service_of(packet->opcode) == proto::Service::kSrd) return on_srd(arrival, *packet, header);
  if (proto::service_of(packet->opcode) == proto::Service::kDc && packet->info().is_request())
    return on_dc_request(addressee, arrival, *packet, header);
  const auto found = connections_.find(addressee);
  if (packet->opcode == proto::kReasonOpcode) {
    if (found != connections_.end() && found->second.requester && comes_along(found->second.qp.route, arrival, header))
      found->second.requester->on_reason(*packet);
    return;
  }
  if (proto::service_of(packet->opcode) == proto::Service::kOurs) return on_pacing(arrival, *packet, header);
  // Early and late packets are part of normal life, so they are only counted.
  if (found == connections_.end() || !engine::can_receive(found->second.qp.state) || !suits(found->second.qp, *packet))
    return answer_for_the_dead(addressee, arrival, *packet, header);
  const engine::QpContext& qp = found->second.qp;
  if (qp.unplugged || !is_from_its_peer(qp, arrival, header)) return;
  if (!qp.pkey.admits(packet->pkey))
    return warn(diag::Origin::nowhere(),
                engine::refuse_pkey(engine_.self(), qp.route.from, qp.qpn, qp.pkey, packet->pkey),
                "a packet from {} was dropped", header.source.text());
  deliver(found->second, *packet, arrival.is_congested);
}

bool Connections::is_from_its_peer(const engine::QpContext& qp, const link::Arrival& arrival,
                                   const proto::NetworkHeader& header) {
  if (comes_along(qp.route, arrival, header) &&
      (qp.route.leads_to_other_user() || ((arrival.vlan_tag ^ qp.route.vlan_tag) & kVlanIdMask) == 0)) [[likely]]
    return true;
  counters_.add_shared(diag::Counter::kWrongSource, arrival.count);
  const Status cause =
      arrival.user != qp.route.user
          ? reject(rule::kPeerAddress, "QP {:#x} is not connected to that sender's user", qp.qpn.raw())
          : reject(rule::kPeerAddress, "QP {:#x} is connected to {}, with its own RoCE version and VLAN", qp.qpn.raw(),
                   qp.route.header.destination.text());
  warn(diag::Origin::nowhere(), cause, "a packet from {} was dropped", header.source.text());
  return false;
}

void Connections::on_srd(const link::Arrival& arrival, const Packet& packet, const proto::NetworkHeader& header) {
  if (!on_srd_packet_ || header.destination.is_multicast() || header.is_grh)
    return counters_.add_shared(diag::Counter::kNoQp);
  if (datagrams_.is_from_impostor(arrival, packet)) return;
  if (packet.info().is_request()) last_request_at_ = now_;
  on_srd_packet_(shard_, arrival, packet, header, now_);
}

// A probe is echoed also if its QP has gone, since all that it asks is whether this socket has been read.
void Connections::on_pacing(const link::Arrival& arrival, const Packet& packet, const proto::NetworkHeader& header) {
  if (packet.opcode == proto::kProbeOpcode) {
    if (header.destination.is_multicast()) return;
    const engine::Route back = route_back(arrival, header);
    outbox_.begin(back,
                  {.opcode = proto::kEchoOpcode,
                   .congestion_bits = arrival.is_congested ? kBackwardCongestion : uint8_t{0},
                   .destination = packet.source,
                   .psn = packet.psn,
                   .source = packet.destination},
                  0);
    return outbox_.send(nullptr);
  }
  Path* path = paths_.find(header.source, packet.source, arrival.user);
  if (path == nullptr) return;
  path->on_heard(now_);
  path->pacer().on_echo(packet.psn, (packet.congestion_bits & kBackwardCongestion) != 0, now_);
  has_had_echo_ = true;
  // UC QPs that wait for room are among the timed ones. Each comes first in its turn.
  if (!timed_.empty()) std::rotate(timed_.begin(), timed_.begin() + 1, timed_.end());
  next_deadline_ = now_;
}

PeerId Connections::sender_of(const Packet& packet, QpId addressee) const {
  if (packet.info().has(proto::kDeth)) return packet.source.peer_id();
  if (const auto found = connections_.find(addressee); found != connections_.end()) return found->second.peer.peer_id();
  const auto tombstone = tombstones_.find(addressee);
  return tombstone != tombstones_.end() ? tombstone->second.ack.destination.peer_id() : PeerId::kNone;
}

// A sender on this host that writes the same file has recorded it already.
void Connections::record(const link::Arrival& arrival, PeerId sender) {
  if (arrival.user != OtherUser::kNone) {
    std::vector<std::byte> packet{arrival.packet.begin(), arrival.packet.end()};
    proto::seal(arrival.envelope, packet);  // Its sender may have left the ICRC out.
    if (!capture_->is_also_written_by(sender)) capture_->record(arrival.envelope, 0, packet);
    return;
  }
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

void Connections::deliver(Connection& connection, const Packet& packet, bool is_congested) {
  if (!std::exchange(connection.touched, true)) touched_.push_back(&connection);
  if (packet.info().kind == proto::Kind::kCnp) {
    counters_.add_shared(diag::Counter::kCnpReceived);
    return connection.path->on_congestion_notice(now_);
  }
  // A READ's responses are paced by our own requests.
  if (is_congested && packet.info().kind == proto::Kind::kReadResponse) connection.path->on_congestion_notice(now_);
  if (is_congested && packet.info().kind != proto::Kind::kAck && now_ >= connection.last_cnp_at + kBetweenCnps) {
    connection.last_cnp_at = now_;
    const Packet notice{.opcode = proto::opcode_for(proto::Service::kCongestion, proto::Kind::kCnp),
                        .migrated = false,
                        .congestion_bits = kBackwardCongestion,
                        .pkey = connection.qp.pkey,
                        .destination = QueueNumber{connection.qp.attr.dest_qp_num}};
    std::memset(outbox_.begin(connection.qp.route, notice, kCnpPayloadBytes), 0, kCnpPayloadBytes);
    outbox_.send(&connection.qp);
    counters_.add_shared(diag::Counter::kCnpSent);
  }
  if (packet.info().is_request()) {
    last_request_at_ = connection.last_request_at = now_;
    connection.requests_unacknowledged += packet.count;
    connection.responder.on_request(packet);
    // One ACK for each message, so that a seed hits the same ones in every run.
    if (fault::hooks_enabled() && fault::injector().has_packet_faults()) connection.responder.send_ack();
  } else if (connection.requester) {
    connection.requester->on_response(packet, now_);
  }
}

void Connections::answer_for_the_dead(QpId qp, const link::Arrival& arrival, const Packet& packet,
                                      const proto::NetworkHeader& header) {
  const auto found = tombstones_.find(qp);
  const proto::Kind kind = packet.info().kind;
  if (found == tombstones_.end() || found->second.until < now_ || !comes_along(found->second.route, arrival, header) ||
      (kind != proto::Kind::kSend && kind != proto::Kind::kWrite) ||
      packet.last_psn().ahead_of(found->second.ack.psn) > 0) {
    return counters_.add_shared(diag::Counter::kNoQp, packet.count);
  }
  if (!packet.ack_request) return;
  outbox_.begin(found->second.route, found->second.ack, 0);
  outbox_.send(nullptr);
}

void Connections::run(Connection& connection, Instant now) {
  run_alone(connection, now);
  give_turns(*connection.path, now);
}

void Connections::run_alone(Connection& connection, Instant now) {
  connection.responder.run(now);
  if (connection.responder.owes_ack() && !std::exchange(connection.owing, true)) owing_.push_back(&connection);
  if (connection.requester) connection.requester->run(now);
  next_deadline_ = std::min(next_deadline_, connection.deadline());
  if (connection.deadline() != kNever && !std::exchange(connection.timed, true)) timed_.push_back(&connection);
}

// Each one that has its turn either sends or leaves the queue.
void Connections::give_turns(const Path& path, Instant now) {
  while (path.next() != QpId::kNone) run_alone(connections_.at(path.next()), now);
}

void Connections::run_timers(Instant now) {
  if (now < next_deadline_) return;
  next_deadline_ = kNever;
  due_.swap(timed_);
  for (Connection* connection : due_) {
    connection->timed = false;
    run(*connection, now);
  }
  due_.clear();
}

void Connections::send_acks() {
  for (Connection* connection : owing_) {
    connection->owing = false;
    connection->requests_unacknowledged = 0;
    connection->responder.send_ack();
  }
  owing_.clear();
  acks_due_at_ = kNever;
}

void Connections::send_urgent_acks(Instant now) {
  if (now >= acks_due_at_) {
    for (Connection* connection : owing_) connection->quick_replies = 0;
  }
  const auto may_wait = [](const Connection* connection) {
    return connection->quick_replies == kHabitOfReplying && connection->requests_unacknowledged == 1;
  };
  if (owing_.empty() || !std::ranges::all_of(owing_, may_wait)) return send_acks();
  acks_due_at_ = std::min(acks_due_at_, now + kLongestAckDelay);
}

void Connections::note_post(Connection& connection, Instant now) {
  if (connection.quick_replies < kHabitOfReplying && now < connection.last_request_at + kLongestAckDelay)
    ++connection.quick_replies;
}

void Connections::collect_proxied_atomics() {
  for (auto& [id, connection] : connections_) connection.responder.collect_proxied_atomic();
}

}  // namespace uroce::roce
