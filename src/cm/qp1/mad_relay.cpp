#include "cm/qp1/mad_relay.h"

#include <fmt/format.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>

#include "shm/users.h"

namespace uroce::cm {
namespace {

// For a process that is stopped, or flooded. Past this, MADs are lost as packets would be.
constexpr size_t kMostWaitingMads = 4096;
constexpr int kLocalMadsPerTurn = 64;
// What one process of another user may make us hold.
constexpr size_t kMostMadsAtDeath = 1 << 16;

std::string relay_name_of(PeerId peer_id) { return fmt::format("qp1-v2/{}", index_of(peer_id)); }

bool is_well_formed(const LocalMad& local_mad) {
  const bool has_packet =
      local_mad.size >= proto::kBthBytes + proto::kIcrcBytes && local_mad.size <= local_mad.bytes.size();
  return local_mad.kind == LocalMad::Kind::kRevocation || local_mad.kind == LocalMad::Kind::kIntroduction ||
         (has_packet && shm::bytes_of(local_mad.envelope.header.is_grh).front() <= std::byte{1});
}

}  // namespace

MadRelay::MadRelay(PeerId peer_id)
    : peer_id_(peer_id),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
      listener_(shm::listen_as(relay_name_of(peer_id))) {
  if (!listener_) throw std::system_error(EADDRINUSE, std::generic_category(), "the socket of the MAD relay");
  watch(EPOLL_CTL_ADD, listener_, EPOLLIN);
}

void MadRelay::watch(int operation, const Fd& socket, uint32_t events) const {
  epoll_event event{events, {.fd = socket.get()}};
  checked(epoll_ctl(poller_.get(), operation, socket.get(), &event), "epoll_ctl");
}

// False if the other side is gone.
bool MadRelay::send_waiting(Outbound& link) const {
  for (; !link.waiting.empty(); link.waiting.pop_front()) {
    if (!shm::send_message(link.socket, shm::bytes_of(link.waiting.front()))) return errno == EAGAIN;
  }
  return true;
}

bool MadRelay::post(PeerId to, const LocalMad& local_mad, OtherUser user) {
  if (const auto known = outbound_.find({to, user}); known != outbound_.end()) {
    Outbound& link = known->second;
    if (link.waiting.size() < kMostWaitingMads) link.waiting.push_back(local_mad);
    if (send_waiting(link)) {
      if (!link.waiting.empty()) watch(EPOLL_CTL_MOD, link.socket, EPOLLOUT);
      return true;
    }
    watch(EPOLL_CTL_DEL, link.socket, 0);
    outbound_.erase(known);  // Another process may have the peer id by now.
  }
  Fd socket = shm::dial(relay_name_of(to), user == OtherUser::kNone ? shm::first_user() : uid_of(user));
  if (!socket || !(user == OtherUser::kNone ? shm::is_same_user(socket) : shm::identify(socket, to) == user))
    return false;
  const LocalMad introduction{LocalMad::Kind::kIntroduction, static_cast<proto::CommId>(index_of(peer_id_) << 24)};
  if (user != OtherUser::kNone && !shm::send_message(socket, shm::bytes_of(introduction))) return false;
  if (!shm::send_message(socket, shm::bytes_of(local_mad))) return false;
  watch(EPOLL_CTL_ADD, socket, 0);
  outbound_[{to, user}].socket = std::move(socket);
  return true;
}

// The holder takes nothing from another user, since it would send that to the network in our name.
void MadRelay::accept() {
  Fd socket = shm::accept_any_user(listener_);
  const bool is_trusted = shm::is_same_user(socket);
  const uid_t caller = shm::user_at(socket);
  const auto is_theirs = [&](const auto& entry) { return entry.second.caller == caller; };
  if (!is_trusted && (peer_id_ == PeerId::kNone ||
                      static_cast<size_t>(std::ranges::count_if(inbound_, is_theirs)) >= shm::most_sockets_per_user()))
    return;
  watch(EPOLL_CTL_ADD, socket, EPOLLIN);
  const int fd = socket.get();
  inbound_.emplace(fd, Inbound{std::move(socket), caller, is_trusted});
}

// False if the link is to be closed.
bool MadRelay::admit(Inbound& link, const LocalMad& local_mad) {
  if (!is_well_formed(local_mad)) return false;
  if (local_mad.kind == LocalMad::Kind::kIntroduction) {
    link.is_trusted = false;
    link.user = shm::identify(link.socket, peer_id_of(local_mad.key));
  }
  return link.is_trusted || (link.user != OtherUser::kNone && local_mad.kind != LocalMad::Kind::kFromWire &&
                             link.mads_at_death.size() < kMostMadsAtDeath);
}

void MadRelay::read(Inbound& link, const Handler& handle) {
  LocalMad local_mad{};
  for (int count = 0; count < kLocalMadsPerTurn; ++count) {
    const auto outcome = shm::receive_only_bytes(link.socket, shm::bytes_of(local_mad));
    if (outcome == shm::Received::Outcome::kNothingYet) return;
    if (const OtherUser user = link.user; outcome != shm::Received::Outcome::kMessage || !admit(link, local_mad)) {
      auto mads_at_death = std::move(link.mads_at_death);
      watch(EPOLL_CTL_DEL, link.socket, 0);
      inbound_.erase(link.socket.get());
      for (auto& [key, mad_at_death] : mads_at_death) handle(mad_at_death, user);
      return;
    }
    switch (local_mad.kind) {
      case LocalMad::Kind::kAtDeath: link.mads_at_death[local_mad.key] = local_mad; break;
      case LocalMad::Kind::kRevocation: link.mads_at_death.erase(local_mad.key); break;
      case LocalMad::Kind::kIntroduction: break;
      default: handle(local_mad, link.user);
    }
  }
}

// One socket at a time, since a handler may close another.
void MadRelay::serve(const Handler& handle) {
  epoll_event event{};
  if (epoll_wait(poller_.get(), &event, 1, 0) != 1) return;
  const int fd = event.data.fd;
  if (fd == listener_.get()) {
    accept();
  } else if (const auto inbound = inbound_.find(fd); inbound != inbound_.end()) {
    read(inbound->second, handle);
  } else {
    const auto outbound =
        std::ranges::find_if(outbound_, [&](const auto& entry) { return entry.second.socket.get() == fd; });
    Outbound& link = outbound->second;
    if ((event.events & EPOLLHUP) == 0 && send_waiting(link))
      return watch(EPOLL_CTL_MOD, link.socket, link.waiting.empty() ? 0U : EPOLLOUT);
    watch(EPOLL_CTL_DEL, link.socket, 0);
    outbound_.erase(outbound);
  }
}

}  // namespace uroce::cm
