#include "cm/qp1/qp1.h"

#include <net/if.h>

#include "diag/explain.h"
#include "engine/loopback.h"
#include "proto/icrc.h"

namespace uroce::cm {
namespace {

proto::NetworkHeader reversed(proto::NetworkHeader header) {
  std::swap(header.source, header.destination);
  header.hop_limit = link::kDefaultHopLimit;
  return header;
}

}  // namespace

PeerId addressee_of(const proto::CmMessage& message, const CmPorts& ports) {
  return message.is_request() ? ports.listener_for(message) : peer_id_of(message.receiver);
}

Qp1::Qp1(engine::Engine& engine, roce::Wire& wire, const CmPorts& ports, Handler on_message)
    : engine_(engine), wire_(wire), ports_(ports), on_message_(std::move(on_message)), relay_(engine.self().peer_id()) {
  engine.progress().watch(relay_.readiness(),
                          [this] { relay_.serve([this](LocalMad& local_mad) { on_local_mad(local_mad); }); });
}

// A packet socket of our own, since the holder has no privileges to count on.
void Qp1::open_raw_link() {
  if (raw_) return;
  const WireSettings& settings = wire_.settings();
  raw_.emplace(if_nametoindex(settings.netdev.c_str()), std::array{proto::kQp1.peer_id()}, settings.vlan != 0);
  engine_.progress().watch(raw_->socket(), [this, &link = *raw_] {
    link.receive([this](link::Arrival& arrival) {
      const auto packet = proto::parse(arrival.packet.first(std::min(arrival.packet.size(), proto::kMadPacketBytes)));
      if (packet && packet->destination == proto::kQp1) on_packet(arrival, true, true);
    });
  });
}

CmPath Qp1::plan(engine::Route route, const proto::CmMessage& request) {
  const PeerId peer = route.is_local() ? ports_.listener_for(request) : PeerId::kNone;
  wire_.plan(route, peer);
  if (route.on_wire && route.needs_raw_frames()) open_raw_link();
  if (route.on_wire && route.is_local()) wire_.listen_at(route.header.destination);
  return {route, peer};
}

void Qp1::listen_at(std::span<const proto::Gid> addresses) {
  for (const proto::Gid& address : addresses) wire_.listen_at(address);
  if (wire_.settings().cm_uses_roce_v1 || wire_.settings().vlan != 0) open_raw_link();
}

LocalMad Qp1::local_mad_for(const CmPath& path, LocalMad::Kind kind, const proto::CmMessage& message) {
  next_psn_ = next_psn_ + 1;
  return {kind, message.sender, 0, {path.route.header, 0, 0}, proto::kMadPacketBytes, encode(message, next_psn_)};
}

void Qp1::send(const CmPath& path, const proto::CmMessage& message) {
  if (path.route.on_wire) {
    next_psn_ = next_psn_ + 1;
    return wire_.send_packet(path.route, proto::qp1_packet(next_psn_), encode(message));
  }
  const PeerId peer = message.is_request() && path.peer == PeerId::kNone ? ports_.listener_for(message) : path.peer;
  if (peer != PeerId::kNone && relay_.post(peer, local_mad_for(path, LocalMad::Kind::kLocal, message))) return;
  if (const auto answer = answer_for_nobody(message))
    relay_.post(engine_.self().peer_id(),
                local_mad_for({{reversed(path.route.header)}}, LocalMad::Kind::kLocal, *answer));
}

void Qp1::send_at_death(const CmPath& path, proto::CommId key, const std::optional<proto::CmMessage>& message) {
  if (path.route.on_wire ? path.route.needs_raw_frames() : path.peer == PeerId::kNone) return;
  LocalMad local_mad =
      message ? local_mad_for(path, LocalMad::Kind::kAtDeath, *message) : LocalMad{LocalMad::Kind::kRevocation};
  local_mad.key = key;
  if (path.route.on_wire) {
    local_mad.interface = wire_.interface_index();
    local_mad.envelope.header = link::as_sent(path.route.header);
  }
  relay_.post(path.route.on_wire ? PeerId::kNone : path.peer, local_mad);
}

void Qp1::on_local_mad(LocalMad& local_mad) {
  link::Arrival arrival{local_mad.envelope, std::span{local_mad.bytes}.first(local_mad.size), 0, false};
  on_packet(arrival, local_mad.kind == LocalMad::Kind::kFromWire, false);
}

void Qp1::on_packet(link::Arrival& arrival, bool on_wire, bool everyone_gets_it) {
  if (on_wire && !wire_.check_arrival(arrival)) return;
  proto::NetworkHeader header = arrival.envelope.header;
  if (on_wire) header = link::as_addressed(header);
  const auto packet = proto::parse(arrival.packet.first(arrival.packet.size() - proto::kIcrcBytes));
  const auto message = packet ? parse_cm(*packet) : std::nullopt;
  if (!message) {
    wire_.count(diag::Counter::kMalformed);
    return warn(diag::Origin::nowhere(), reject(rule::kCmMessage, "it is no message of the connection manager"),
                "a packet for QP1 from {} was dropped", header.source.text());
  }
  if (const PeerId addressee = everyone_gets_it ? addressee_of(*message, ports_) : PeerId::kNone;
      addressee != PeerId::kNone && addressee != engine_.self().peer_id())
    return;
  if (on_wire) wire_.record(arrival, peer_id_of(message->sender));
  if (on_wire && message->kind == proto::CmKind::kDreq) wire_.catch_up();
  on_message_(
      *message,
      {{.header = reversed(header), .vlan_tag = arrival.vlan_tag, .next_hop = arrival.source_mac, .on_wire = on_wire},
       peer_id_of(message->sender)});
}

}  // namespace uroce::cm
