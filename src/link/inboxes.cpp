#include "link/inboxes.h"

#include <sys/epoll.h>

#include "diag/explain.h"
#include "engine/loopback.h"

namespace uroce::link {

Inboxes::Inboxes(engine::Engine& engine, engine::Shard shard, unsigned interface, Counters& counters,
                 uint32_t longest_run)
    : engine_(engine),
      shard_(shard),
      lock_(engine.lock_of(shard)),
      interface_(interface),
      counters_(counters),
      longest_run_(longest_run),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {}

void Inboxes::watch(const Fd& socket, const Inbox* inbox) {
  epoll_event event{EPOLLIN, {.ptr = const_cast<Inbox*>(inbox)}};
  checked(epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket.get(), &event), "epoll_ctl");
}

void Inboxes::add(Inbox inbox) {
  std::list<Inbox> added{std::move(inbox)};
  const std::lock_guard lock{lock_};
  watch(*added.front().socket, &added.front());
  inboxes_.splice(inboxes_.end(), added);
}

// Needs the shard's lock.
void Inboxes::remove_if(const std::function<bool(const Inbox&)>& is_unwanted) {
  inboxes_.remove_if([&](const Inbox& inbox) {
    if (!is_unwanted(inbox)) return false;
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, inbox.socket->get(), nullptr);
    return true;
  });
}

void Inboxes::listen_at(const proto::Gid& address) {
  const proto::Gid carrier = engine::carrier_of(address);
  if (std::ranges::find(carriers_, carrier) != carriers_.end()) return;
  if (!lease_) engine_.progress().watch(lease_.emplace().connection(), [this] { borrow_again(); });
  for (const PeerId peer_id : engine_.peer_ids()) borrow(carrier, peer_id);
  carriers_.push_back(carrier);
}

void Inboxes::borrow(const proto::Gid& carrier, PeerId peer_id) {
  auto [socket, is_relayed] =
      lease_.value().borrow({carrier, interface_, static_cast<uint32_t>(qp_block(peer_id, index_of(shard_)))});
  add({is_relayed ? Kind::kRelayed : Kind::kLent, std::make_shared<const Fd>(std::move(socket)), carrier});
}

void Inboxes::add_peer_id(PeerId peer_id) {
  for (const proto::Gid& carrier : carriers_) borrow(carrier, peer_id);
  std::vector<PeerId> peer_ids = engine_.peer_ids();
  peer_ids.push_back(peer_id);
  if (raw_) raw_->keep_only(raw_blocks(peer_ids));
}

// The holder has died, and the kernel has reshuffled its sockets. What is lost meanwhile is sent again.
void Inboxes::borrow_again() {
  if (!lease_ || !shm::has_hung_up(lease_->connection())) return;  // Woken by an answer that another thread has read.
  engine_.progress().forget(lease_->connection());
  lease_.reset();
  {
    const std::lock_guard lock{lock_};
    remove_if([](const Inbox& inbox) { return inbox.kind == Kind::kLent || inbox.kind == Kind::kRelayed; });
  }
  try {
    for (const proto::Gid& address : std::exchange(carriers_, {})) listen_at(address);
  } catch (const Refusal& refusal) {
    explain(Status{&refusal.rule()}, "the holder of the port has died, and this process receives no more packets");
  }
}

// The first shard takes what is for multicast groups.
std::vector<QpBlock> Inboxes::raw_blocks(const std::vector<PeerId>& peer_ids) const {
  std::vector<QpBlock> blocks;
  blocks.reserve(peer_ids.size() + 1);
  for (const PeerId peer_id : peer_ids) blocks.push_back(qp_block(peer_id, index_of(shard_)));
  if (shard_ == engine::kFirstWireShard) blocks.push_back(kMulticastQpn.block());
  return blocks;
}

void Inboxes::open_raw_link(bool with_vlan) {
  if (raw_) return;
  RawLink link{interface_, raw_blocks(engine_.peer_ids()), with_vlan};
  const std::lock_guard lock{lock_};
  watch(link.socket(), nullptr);
  raw_ = std::move(link);
}

// Each socket on a group's address gets its own copy, so no holder is needed.
void Inboxes::join(const proto::Gid& group, const proto::Gid& source) {
  const proto::Gid address = ip_group(group, source);
  if (const std::lock_guard lock{lock_};
      !address.is_multicast() || std::ranges::any_of(inboxes_, [&](const Inbox& inbox) {
        return inbox.address == address && inbox.group == group;
      }))
    return;
  const SocketAddress bound{address, roce_udp_port(interface_), interface_};
  Fd socket = bound_udp_socket(bound, SO_REUSEADDR);
  prepare_to_receive(socket);
  group_req request{interface_, {}};
  std::memcpy(&request.gr_group, bound.get(), bound.size());
  checked(
      setsockopt(socket.get(), bound.is_ipv4() ? IPPROTO_IP : IPPROTO_IPV6, MCAST_JOIN_GROUP, &request, sizeof request),
      "joining the group");
  add({Kind::kGroup, std::make_shared<const Fd>(std::move(socket)), address, group});
}

void Inboxes::leave(const proto::Gid& group) {
  const std::lock_guard lock{lock_};
  remove_if([&](const Inbox& inbox) { return inbox.kind == Kind::kGroup && inbox.group == group; });
}

bool Inboxes::check(Arrival& arrival) {
  counters_.add_shared(Counter::kReceived);
  if (arrival.id_known ? proto::is_sealed(arrival.envelope, arrival.packet)
                       : proto::is_sealed_with_some_id(arrival.envelope, arrival.packet))
    return true;
  const size_t size = arrival.packet.size();
  const bool malformed = !proto::is_packet_size(size);
  counters_.add_shared(malformed ? Counter::kMalformed : Counter::kBadIcrc);
  warn(diag::Origin::nowhere(),
       reject(rule::kBadPacket, "{}", malformed ? "no packet has that size" : "its ICRC is wrong"),
       "{} bytes from {} were dropped", size, arrival.envelope.header.source.text());
  return false;
}

// With the IP IDs that uroce's senders use.
bool Inboxes::is_sealed(const Arrival& arrival) {
  const size_t size = arrival.packet.size() / arrival.count;
  icrc_.use(arrival.envelope.header, arrival.envelope.source_port);
  for (uint32_t index = 0; index < arrival.count; ++index) {
    if (!icrc_.is_sealed(arrival.envelope.ip_id + index, arrival.packet.subspan(index * size, size))) return false;
  }
  return true;
}

void Inboxes::pass_on_if_sound(Arrival& arrival, const ArrivalHandler& handle) {
  if (!arrival.has_icrc || is_sealed(arrival)) [[likely]] {
    counters_.add_shared(Counter::kReceived, arrival.count);
    return handle(arrival);
  }
  for_each_run(arrival, arrival.packet.size() / arrival.count, 1, [&](Arrival& single) {
    if (check(single)) handle(single);
  });
}

size_t Inboxes::read(const Inbox* inbox, const ArrivalHandler& handle) {
  if (inbox == nullptr) return raw_ ? raw_->receive(handle) : 0;
  if (inbox->kind == Kind::kLent || inbox->kind == Kind::kGroup)
    return datagrams_.receive(*inbox->socket, inbox->address, longest_run_, handle);
  const auto packets = trains_.receive(*inbox->socket, inbox->user, longest_run_, handle);
  if (!packets) remove_if([&](const Inbox& other) { return &other == inbox; });
  return packets.value_or(0);
}

size_t Inboxes::receive(const ArrivalHandler& handle) {
  const auto if_sound = [&](Arrival& arrival) { pass_on_if_sound(arrival, handle); };
  const ArrivalHandler checked_handler{std::cref(if_sound)};
  if (inboxes_.size() == 1 && !raw_) return read(&inboxes_.front(), checked_handler);  // Spares a system call.
  std::array<epoll_event, 8> ready;
  const long count = syscall(SYS_epoll_pwait, poller_.get(), ready.data(), ready.size(), 0, nullptr, 0);
  size_t received = 0;
  for (long i = 0; i < count; ++i) received += read(static_cast<const Inbox*>(ready[i].data.ptr), checked_handler);
  return received;
}

}  // namespace uroce::link
