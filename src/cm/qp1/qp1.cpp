#include "cm/qp1/qp1.h"

#include <fmt/ranges.h>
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

// Programs with QPs of their own put any number there, so only another user's counts as a lie.
bool poses_as_another(const proto::CmMessage& message, OtherUser sender) {
  const std::set claimed{peer_id_of(message.sender),
                         QueueNumber{message.kind == proto::CmKind::kDreq ? 0 : message.qpn}.peer_id(),
                         QueueNumber{message.xrc_qpn}.peer_id()};
  return std::ranges::any_of(
      claimed, [&](PeerId peer_id) { return peer_id != PeerId::kNone && shm::is_someone_elses(peer_id, sender); });
}

}  // namespace

PeerId addressee_of(const proto::CmMessage& message, const CmPorts& ports) {
  return message.is_request() ? ports.listener_for(message) : peer_id_of(message.receiver);
}

Qp1::Qp1(engine::Engine& engine, roce::Wire& wire, const CmPorts& ports, Handler on_message)
    : engine_(engine), wire_(wire), ports_(ports), on_message_(std::move(on_message)), relay_(engine.self().peer_id()) {
  engine.progress().watch(relay_.readiness(), [this] {
    relay_.serve([this](LocalMad& local_mad, OtherUser sender) { on_local_mad(local_mad, sender); });
  });
}

// A packet socket of our own, since the holder has no privileges to count on.
void Qp1::open_raw_link() {
  if (raw_) return;
  const WireSettings& settings = wire_.settings();
  raw_.emplace(if_nametoindex(settings.netdev.c_str()), std::array{QpBlock::kOfQp1}, settings.vlan != 0);
  engine_.progress().watch(raw_->socket(), [this, &link = *raw_] {
    link.receive([this](link::Arrival& arrival) {
      const auto packet = proto::parse(arrival.packet.first(std::min(arrival.packet.size(), proto::kMadPacketBytes)));
      if (packet && packet->destination == proto::kQp1) on_packet(arrival, true, true);
    });
  });
}

CmPath Qp1::plan(engine::Route route, const proto::CmMessage& request) {
  CmPath path{route, PeerId::kNone};
  look_for_listener(path, request, false);
  if (path.route.leads_to_other_user()) return path;
  wire_.plan(path.route, proto::kQp1, {path.peer, 0});
  if (path.route.on_wire && route.needs_raw_frames()) open_raw_link();
  if (path.route.on_wire && route.is_local()) wire_.listen_at(route.header.destination);
  return path;
}

std::map<OtherUser, PeerId> Qp1::other_listeners(const proto::CmMessage& request) const {
  std::map<OtherUser, PeerId> listeners;
  for (const PeerId peer_id : ports_.listeners_on_host(request)) {
    if (const OtherUser user = shm::other_user_with(peer_id); user != OtherUser::kNone)
      listeners.emplace(user, peer_id);
  }
  return listeners;
}

// Users may run the same job side by side, so our own user's server comes first, also while it starts or restarts.
// Root's is next. Among other users there must be no choice, or one could take another's clients.
void Qp1::look_for_listener(CmPath& path, const proto::CmMessage& request, bool is_last_try) {
  if (!path.route.is_local() || path.peer != PeerId::kNone) return;
  path.route.user = OtherUser::kNone;
  path.peer = ports_.listener_for(request);
  if (path.peer != PeerId::kNone) own_services_.insert(request.service);
  if (path.peer != PeerId::kNone || (!is_last_try && own_services_.contains(request.service))) return;
  const auto listeners = other_listeners(request);
  if (listeners.empty() || (listeners.size() > 1 && !listeners.contains(other_user(0))) ||
      (!is_last_try && ports_.is_bound(request)) || !wire_.plan_for_other_user(path.route, listeners.begin()->second))
    return;
  path.peer = listeners.begin()->second;
  path.route.on_wire = false;
}

std::string Qp1::why_no_other_listener(const proto::CmMessage& request) const {
  std::vector<uint32_t> users;
  for (const auto& [user, peer_id] : other_listeners(request)) users.push_back(uid_of(user));
  if (users.size() < 2) return {};
  return fmt::format(" for this user; users {} each do, so give those servers different ports",
                     fmt::join(users, " and "));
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
  // As on a cable, it overtakes no ACK of ours.
  if (path.leads_to_packets()) wire_.for_each(std::mem_fn(&roce::WireShard::send_acks));
  if (path.route.on_wire) {
    next_psn_ = next_psn_ + 1;
    return wire_.send_packet(path.route, proto::qp1_packet(next_psn_), encode(message));
  }
  if (path.peer != PeerId::kNone &&
      relay_.post(path.peer, local_mad_for(path, LocalMad::Kind::kLocal, message), path.route.user))
    return;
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
  relay_.post(path.route.on_wire ? PeerId::kNone : path.peer, local_mad, path.route.user);
}

void Qp1::on_local_mad(LocalMad& local_mad, OtherUser sender) {
  link::Arrival arrival{
      .envelope = local_mad.envelope, .packet = std::span{local_mad.bytes}.first(local_mad.size), .user = sender};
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
  if (arrival.user != OtherUser::kNone && poses_as_another(*message, arrival.user)) {
    wire_.count(diag::Counter::kWrongSource);
    return warn(diag::Origin::nowhere(), reject(rule::kCmMessage, "it speaks for a process of another user"),
                "a {} from user {} was dropped", name_of(message->kind), uid_of(arrival.user));
  }
  if (on_wire) wire_.record(arrival, peer_id_of(message->sender));
  const CmPath back{{.header = reversed(header),
                     .vlan_tag = arrival.vlan_tag,
                     .next_hop = arrival.source_mac,
                     .on_wire = on_wire,
                     .user = arrival.user},
                    peer_id_of(message->sender)};
  // A disconnection would flush what an ACK still unread completes.
  if (back.leads_to_packets() && message->kind == proto::CmKind::kDreq)
    wire_.for_each(std::mem_fn(&roce::WireShard::catch_up));
  on_message_(*message, back);
}

}  // namespace uroce::cm
