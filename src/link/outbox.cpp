#include "link/outbox.h"

#include "diag/explain.h"
#include "engine/loopback.h"
#include "proto/cm_message.h"
#include "proto/icrc.h"

namespace uroce::link {
namespace {

constexpr uint8_t kEcnCapable = 2;

// Such packets share one socket, or a stranger could have us open one for each block.
constexpr bool answers_anybody(uint8_t opcode) {
  return opcode == proto::kEchoOpcode || opcode >= proto::kSrdReadResponseOpcode;
}

}  // namespace

proto::NetworkHeader as_sent(proto::NetworkHeader header) {
  if (header.hop_limit == 0) header.hop_limit = kDefaultHopLimit;
  if (header.is_grh) return header;
  header.traffic_class = (header.traffic_class & ~3) | kEcnCapable;
  header.destination = header.destination.is_multicast() ? ip_group(header.destination, header.source)
                                                         : engine::carrier_of(header.destination);
  header.source = engine::carrier_of(header.source);
  return header;
}

proto::NetworkHeader as_addressed(proto::NetworkHeader header) {
  header.source = engine::carried_by(header.source);
  header.destination = engine::carried_by(header.destination);
  return header;
}

size_t socket_capacity() {
  const Fd socket{checked(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket")};
  for (const int which : {SO_RCVBUF, SO_SNDBUF}) set_option(socket, SOL_SOCKET, which, kSocketBufferBytes);
  return std::min(buffer_bytes_of(socket, SO_RCVBUF), buffer_bytes_of(socket, SO_SNDBUF));
}

Outbox::Outbox(engine::Engine& engine, progress::EngineThread& thread, const Port& port, const Interface& interface,
               const Inboxes& inboxes)
    : engine_(engine),
      thread_(thread),
      port_(port),
      mac_(interface.mac),
      inboxes_(inboxes),
      udp_(interface.index, port.settings.segmentation_offload),
      users_(engine.self().peer_id()),
      faults_(port.device_names),
      last_as_sent_(as_sent(last_header_)) {}

void Outbox::open_socket_for(const engine::Route& route, QpBlock target) {
  udp_.open_socket_for(engine::carrier_of(route.header.source), target);
}

void Outbox::close_sockets_for(QpBlock target) noexcept {
  udp_.close_sockets_for(target);
  users_.close_sockets_for(target);
}

bool Outbox::has_room_towards(const engine::Route& route, QueueNumber destination) noexcept {
  constexpr size_t kLongQueue = 128 << 10;
  return route.leads_to_other_user() || route.needs_raw_frames() ||
         udp_.queued_bytes(engine::carrier_of(route.header.source), destination.block()) < kLongQueue;
}

size_t Outbox::flush() noexcept {
  if (!held_.empty()) [[unlikely]]
    send_held(Clock::now());
  if (uncounted_ != 0) port_.counters.add_shared(Counter::kSent, uncounted_);
  udp_.flush();
  users_.flush();
  return std::exchange(uncounted_, 0);
}

// Nothing changes a packet between two users, so there only a fault or a capture needs an ICRC.
void Outbox::reserve(const engine::Route& route, QueueNumber destination, size_t bytes) noexcept {
  begun_route_ = &route;
  begun_for_ = destination;
  begun_has_icrc_ = !route.leads_to_other_user() || port_.capture != nullptr || fault::hooks_enabled();
  begun_ = route.leads_to_other_user() ? users_.reserve(route, destination.block(), bytes, begun_has_icrc_)
                                       : udp_.reserve(bytes);
}

std::byte* Outbox::begin(const engine::Route& route, const proto::Packet& packet, size_t payload_bytes) noexcept {
  reserve(route, packet.destination, proto::packet_bytes(packet.info(), payload_bytes));
  return proto::encode(packet, payload_bytes, begun_.data());
}

void Outbox::send(const engine::QpContext* sender) noexcept {
  if (fault::hooks_enabled() && begun_has_icrc_) [[unlikely]]
    return send_with_faults(sender);
  transmit(false);
}

void Outbox::transmit(bool corrupted) noexcept {
  const engine::Route& route = *begun_route_;
  ++uncounted_;
  if (route.header != last_header_) [[unlikely]]
    last_as_sent_ = as_sent(last_header_ = route.header);
  if (route.leads_to_other_user()) {
    users_.commit();
    if (begun_has_icrc_) transmit_with_envelope(corrupted);
  } else if (route.needs_raw_frames()) {
    transmit_with_envelope(corrupted);
  } else {
    udp_.commit(last_as_sent_, begun_for_.block(), begun_, answers_anybody(static_cast<uint8_t>(begun_[0])));
    if (corrupted || port_.capture != nullptr) transmit_with_envelope(corrupted);
  }
}

// The steps of transmit() that need to know the packet's envelope.
void Outbox::transmit_with_envelope(bool corrupted) noexcept {
  const engine::Route& route = *begun_route_;
  proto::Envelope envelope{route.header, 0, 0};
  if (route.needs_raw_frames()) envelope = {last_as_sent_, static_cast<uint16_t>(0xc000 | begun_for_.index()), 0};
  if (route.needs_raw_frames() || route.leads_to_other_user()) {
    proto::seal(envelope, begun_);
  } else {
    envelope = udp_.last_envelope();
  }
  if (corrupted) corrupt(envelope, begun_);
  if (const auto& raw = inboxes_.raw_link(); raw && route.needs_raw_frames())
    raw->send({route.next_hop, mac_, route.vlan_tag}, envelope, begun_);
  if (port_.capture != nullptr) port_.capture->record(envelope, route.vlan_tag, begun_);
}

void Outbox::transmit(const Held& held) noexcept {
  reserve(held.route, held.destination, held.bytes.size());
  std::ranges::copy(held.bytes, begun_.begin());
  transmit(held.corrupted);
}

void Outbox::send_with_faults(const engine::QpContext* qp) noexcept {
  const engine::Route& route = *begun_route_;
  if (engine_.is_unplugged(route.from)) return;
  const auto packet = proto::parse(begun_.first(begun_.size() - proto::kIcrcBytes));
  if (!fault::injector().has_packet_faults() || !packet || (qp == nullptr && begun_for_ != proto::kQp1))
    return transmit(false);
  if (packet->info().kind > proto::Kind::kCnp) return transmit(false);  // A card would not send it at all.

  const PacketFaults::Fate fate = faults_.decide(qp, route, *packet);
  if (fate.dropped) return;
  const Held copy{route, begun_for_, {begun_.begin(), begun_.end()}, fate.corrupted, fate.delay == Duration{}};
  const Duration delay = fate.delay + fate.wait_to_be_overtaken;
  for (int copies = fate.duplicated ? 2 : 1; copies > 0; --copies)
    delay == Duration{} ? transmit(copy) : void(held_.emplace(Clock::now() + delay, copy));
  if (delay != Duration{}) return;
  std::erase_if(held_, [&](const auto& entry) {
    const bool overtaken = entry.second.until_overtaken && entry.second.destination == copy.destination;
    if (overtaken) transmit(entry.second);
    return overtaken;
  });
}

void Outbox::send_held(Instant due_by) noexcept {
  for (; !held_.empty() && held_.begin()->first <= due_by; held_.erase(held_.begin())) transmit(held_.begin()->second);
  if (!held_.empty()) thread_.wake_by(held_.begin()->first);
}

}  // namespace uroce::link
