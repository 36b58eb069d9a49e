#include "link/links.h"

#include <sys/epoll.h>

#include "diag/explain.h"
#include "engine/loopback.h"
#include "proto/cm_message.h"
#include "proto/icrc.h"

namespace uroce::link {
namespace {

constexpr uint8_t kEcnCapable = 2;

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

Links::Links(engine::Engine& engine, Spinlock& lock, const WireSettings& settings, const Words& device_names,
             Counters& counters, const Capture* capture)
    : engine_(engine),
      lock_(lock),
      settings_(settings),
      counters_(counters),
      capture_(capture),
      interface_(settings.netdev.empty() ? Interface{} : read_interface(settings.netdev)),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
      sender_(interface_.index, settings.segmentation_offload),
      faults_(device_names) {}

void Links::watch(const Fd& socket, const Inbox* inbox) {
  epoll_event event{EPOLLIN, {.ptr = const_cast<Inbox*>(inbox)}};
  checked(epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket.get(), &event), "epoll_ctl");
}

void Links::add(Inbox inbox) {
  const std::lock_guard lock{lock_};
  const Inbox& added = inboxes_.emplace_back(std::move(inbox));
  watch(added.socket, &added);
}

void Links::listen_at(const proto::Gid& address) {
  const proto::Gid carrier = engine::carrier_of(address);
  if (std::ranges::find(inboxes_, carrier, &Inbox::address) != inboxes_.end()) return;
  if (!lease_) engine_.progress().watch(lease_.emplace().connection(), [this] { borrow_again(); });
  for (const PeerId peer_id : engine_.peer_ids()) borrow(carrier, peer_id);
}

void Links::borrow(const proto::Gid& carrier, PeerId peer_id) {
  add({lease_->borrow({carrier, interface_.index, static_cast<uint32_t>(peer_id)}), carrier, {}});
}

void Links::add_peer_id(PeerId peer_id) {
  std::vector<proto::Gid> carriers;
  for (const Inbox& inbox : inboxes_) {
    if (!inbox.group && std::ranges::find(carriers, inbox.address) == carriers.end()) carriers.push_back(inbox.address);
  }
  for (const proto::Gid& carrier : carriers) borrow(carrier, peer_id);
  std::vector<PeerId> peer_ids = engine_.peer_ids();
  peer_ids.push_back(peer_id);
  if (raw_) raw_->keep_only(peer_ids);
}

// The holder has died, and the kernel has reshuffled its sockets. What is lost meanwhile is sent again.
void Links::borrow_again() {
  if (!lease_ || !shm::has_hung_up(lease_->connection())) return;  // Woken by an answer that another thread has read.
  engine_.progress().forget(lease_->connection());
  lease_.reset();
  std::vector<proto::Gid> addresses;
  {
    const std::lock_guard lock{lock_};
    inboxes_.remove_if([&](const Inbox& inbox) {
      if (inbox.group) return false;
      epoll_ctl(poller_.get(), EPOLL_CTL_DEL, inbox.socket.get(), nullptr);
      addresses.push_back(inbox.address);
      return true;
    });
  }
  try {
    for (const proto::Gid& address : addresses) listen_at(address);
  } catch (const Refusal& refusal) {
    explain(Status{&refusal.rule()}, "the holder of the port has died, and this process receives no more packets");
  }
}

void Links::open_socket_for(const engine::Route& route, PeerId target) {
  const std::lock_guard lock{lock_};
  sender_.open_socket_for(engine::carrier_of(route.header.source), target);
}

void Links::open_raw_link() {
  if (raw_) return;
  RawLink link{interface_.index, engine_.peer_ids(), settings_.vlan != 0};
  watch(link.socket(), nullptr);
  const std::lock_guard lock{lock_};
  raw_ = std::move(link);
}

// Each socket on a group's address gets its own copy, so no holder is needed.
void Links::join(const proto::Gid& group, const proto::Gid& source) {
  const proto::Gid address = ip_group(group, source);
  if (!address.is_multicast() || std::ranges::any_of(inboxes_, [&](const Inbox& inbox) {
        return inbox.address == address && inbox.group == group;
      }))
    return;
  const SocketAddress bound{address, proto::kRocePort, interface_.index};
  Fd socket = bound_udp_socket(bound, SO_REUSEADDR);
  prepare_to_receive(socket);
  group_req request{interface_.index, {}};
  std::memcpy(&request.gr_group, bound.get(), bound.size());
  checked(
      setsockopt(socket.get(), bound.is_ipv4() ? IPPROTO_IP : IPPROTO_IPV6, MCAST_JOIN_GROUP, &request, sizeof request),
      "joining the group");
  add({std::move(socket), address, group});
}

void Links::leave(const proto::Gid& group) {
  const std::lock_guard lock{lock_};
  inboxes_.remove_if([&](const Inbox& inbox) {
    return inbox.group == group && epoll_ctl(poller_.get(), EPOLL_CTL_DEL, inbox.socket.get(), nullptr) == 0;
  });
}

std::byte* Links::begin(const engine::Route& route, const proto::Packet& packet, size_t payload_bytes) noexcept {
  begun_route_ = &route;
  begun_for_ = packet.destination;
  begun_ = sender_.reserve(proto::packet_bytes(packet.info(), payload_bytes));
  return proto::encode(packet, payload_bytes, begun_.data());
}

void Links::send(const engine::QpContext* sender) noexcept {
  if (fault::hooks_enabled()) [[unlikely]]
    return send_with_faults(sender);
  transmit(*begun_route_, begun_for_, begun_, false);
}

// `packet` is what the sender reserved last.
void Links::transmit(const engine::Route& route, QueueNumber destination, std::span<std::byte> packet,
                     bool corrupted) noexcept {
  proto::Envelope envelope{as_sent(route.header), static_cast<uint16_t>(0xc000 | destination.index()), 0};
  if (route.needs_raw_frames()) {
    proto::seal(envelope, packet);
  } else {
    envelope = sender_.commit(envelope.header, destination.peer_id(), packet);
  }
  if (corrupted) [[unlikely]]
    corrupt(envelope, packet);
  if (route.needs_raw_frames() && raw_) raw_->send({route.next_hop, interface_.mac, route.vlan_tag}, envelope, packet);
  counters_.add(Counter::kSent);
  if (capture_ != nullptr) capture_->record(envelope, route.vlan_tag, packet);
}

void Links::transmit(const Held& held) noexcept {
  const std::span room = sender_.reserve(held.bytes.size());
  std::ranges::copy(held.bytes, room.begin());
  transmit(held.route, held.destination, room, held.corrupted);
}

void Links::send_with_faults(const engine::QpContext* qp) noexcept {
  constexpr std::chrono::milliseconds kLongestWaitToBeOvertaken{1};
  const engine::Route& route = *begun_route_;
  if (engine_.is_unplugged(route.from)) return;
  const auto packet = proto::parse(begun_.first(begun_.size() - proto::kIcrcBytes));
  if (!fault::injector().has_packet_faults() || !packet || (qp == nullptr && begun_for_ != proto::kQp1))
    return transmit(route, begun_for_, begun_, false);

  const PacketFaults::Fate fate = faults_.decide(qp, route, *packet);
  if (fate.dropped) return;
  const Held copy{
      route, begun_for_, {begun_.begin(), begun_.end()}, fate.corrupted, fate.reordered && fate.delay == Duration{}};
  const Duration delay = fate.delay + (fate.reordered ? kLongestWaitToBeOvertaken : Duration{});
  for (int copies = fate.duplicated ? 2 : 1; copies > 0; --copies)
    delay == Duration{} ? transmit(copy) : void(held_.emplace(Clock::now() + delay, copy));
  if (delay != Duration{}) return;
  std::erase_if(held_, [&](const auto& entry) {
    const bool overtaken = entry.second.until_overtaken && entry.second.destination == copy.destination;
    if (overtaken) transmit(entry.second);
    return overtaken;
  });
}

void Links::send_held(Instant due_by) noexcept {
  for (; !held_.empty() && held_.begin()->first <= due_by; held_.erase(held_.begin())) transmit(held_.begin()->second);
  if (!held_.empty()) engine_.progress().wake_by(held_.begin()->first);
}

bool Links::check(Arrival& arrival) {
  counters_.add(Counter::kReceived);
  if (arrival.id_known ? proto::is_sealed(arrival.envelope, arrival.packet)
                       : proto::is_sealed_with_some_id(arrival.envelope, arrival.packet))
    return true;
  const size_t size = arrival.packet.size();
  const bool malformed = !proto::is_packet_size(size);
  counters_.add(malformed ? Counter::kMalformed : Counter::kBadIcrc);
  warn(diag::Origin::nowhere(),
       reject(rule::kBadPacket, "{}", malformed ? "no packet has that size" : "its ICRC is wrong"),
       "{} bytes from {} were dropped", size, arrival.envelope.header.source.text());
  return false;
}

size_t Links::receive(const ArrivalHandler& handle) {
  const auto if_sound = [&](Arrival& arrival) {
    if (check(arrival)) handle(arrival);
  };
  const ArrivalHandler checked_handler{std::cref(if_sound)};
  const auto read = [&](const Inbox* inbox) {
    if (inbox == nullptr) return raw_ ? raw_->receive(checked_handler) : 0;
    return receiver_.receive(inbox->socket, inbox->address, checked_handler);
  };
  if (inboxes_.size() == 1 && !raw_) return read(&inboxes_.front());  // Spares a system call.
  std::array<epoll_event, 8> ready;
  const long count = syscall(SYS_epoll_pwait, poller_.get(), ready.data(), ready.size(), 0, nullptr, 0);
  size_t received = 0;
  for (long i = 0; i < count; ++i) received += read(static_cast<const Inbox*>(ready[i].data.ptr));
  return received;
}

}  // namespace uroce::link
