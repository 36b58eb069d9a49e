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

Slot addressee_of(const proto::CmMessage& message, const CmPorts& ports) {
  return message.is_request() ? ports.listener_for(message) : slot_of(message.receiver);
}

Qp1::Qp1(engine::Nic& nic, roce::Wire& wire, const CmPorts& ports, Handler on_message)
    : nic_(nic), wire_(wire), ports_(ports), on_message_(std::move(on_message)), mailroom_(nic.self().slot()) {
  nic.progress().watch(mailroom_.readiness(),
                       [this] { mailroom_.serve([this](Letter& letter) { on_letter(letter); }); });
}

// A packet socket of our own, since the holder has no privileges to count on.
void Qp1::open_raw_link() {
  if (raw_) return;
  const WireSettings& settings = wire_.settings();
  raw_.emplace(if_nametoindex(settings.netdev.c_str()), proto::kQp1.slot(), settings.vlan != 0);
  nic_.progress().watch(raw_->socket(), [this, &link = *raw_] {
    link.receive([this](link::Arrival& arrival) {
      const auto packet = proto::parse(arrival.packet.first(std::min(arrival.packet.size(), proto::kMadPacketBytes)));
      if (packet && packet->destination == proto::kQp1) on_packet(arrival, true, true);
    });
  });
}

CmPath Qp1::plan(engine::Route route, const proto::CmMessage& request) {
  const Slot peer = route.is_local() ? ports_.listener_for(request) : Slot::kNone;
  wire_.plan(route, peer);
  if (route.on_wire && route.needs_raw_frames()) open_raw_link();
  if (route.on_wire && route.is_local()) wire_.listen_at(route.header.destination);
  return {route, peer};
}

void Qp1::listen_at(std::span<const proto::Gid> addresses) {
  for (const proto::Gid& address : addresses) wire_.listen_at(address);
  if (wire_.settings().cm_uses_roce_v1 || wire_.settings().vlan != 0) open_raw_link();
}

Letter Qp1::letter_for(const CmPath& path, Letter::Kind kind, const proto::CmMessage& message) {
  next_psn_ = next_psn_ + 1;
  return {kind, message.sender, 0, {path.route.header, 0, 0}, proto::kMadPacketBytes, encode(message, next_psn_)};
}

void Qp1::send(const CmPath& path, const proto::CmMessage& message) {
  if (path.route.on_wire) {
    next_psn_ = next_psn_ + 1;
    return wire_.send_packet(path.route, proto::qp1_packet(next_psn_), encode(message));
  }
  const Slot peer = message.is_request() && path.peer == Slot::kNone ? ports_.listener_for(message) : path.peer;
  if (peer != Slot::kNone && mailroom_.post(peer, letter_for(path, Letter::Kind::kLocal, message))) return;
  if (const auto answer = answer_for_nobody(message))
    mailroom_.post(nic_.self().slot(), letter_for({{reversed(path.route.header)}}, Letter::Kind::kLocal, *answer));
}

void Qp1::leave_will(const CmPath& path, proto::CommId key, const std::optional<proto::CmMessage>& message) {
  if (path.route.on_wire ? path.route.needs_raw_frames() : path.peer == Slot::kNone) return;
  Letter letter = message ? letter_for(path, Letter::Kind::kWill, *message) : Letter{Letter::Kind::kRevocation};
  letter.key = key;
  if (path.route.on_wire) {
    letter.interface = wire_.interface_index();
    letter.envelope.header = link::as_sent(path.route.header);
  }
  mailroom_.post(path.route.on_wire ? Slot::kNone : path.peer, letter);
}

void Qp1::on_letter(Letter& letter) {
  link::Arrival arrival{letter.envelope, std::span{letter.bytes}.first(letter.size), 0, false};
  on_packet(arrival, letter.kind == Letter::Kind::kFromWire, false);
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
  if (const Slot addressee = everyone_gets_it ? addressee_of(*message, ports_) : Slot::kNone;
      addressee != Slot::kNone && addressee != nic_.self().slot())
    return;
  if (on_wire) wire_.record(arrival, slot_of(message->sender));
  if (on_wire && message->kind == proto::CmKind::kDreq) wire_.catch_up();
  on_message_(
      *message,
      {{.header = reversed(header), .vlan_tag = arrival.vlan_tag, .next_hop = arrival.source_mac, .on_wire = on_wire},
       slot_of(message->sender)});
}

}  // namespace uroce::cm
