#include "cm/qp1/mad_relay.h"

#include <fmt/format.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>

#include "shm/local_socket.h"

namespace uroce::cm {
namespace {

// For a process that is stopped, or flooded. Past this, MADs are lost as packets would be.
constexpr size_t kMostWaitingMads = 4096;
constexpr int kLocalMadsPerTurn = 64;

std::string relay_name_of(PeerId peer_id) { return fmt::format("qp1-v1/{}", index_of(peer_id)); }

bool is_well_formed(const LocalMad& local_mad) {
  const bool has_packet =
      local_mad.size >= proto::kBthBytes + proto::kIcrcBytes && local_mad.size <= local_mad.bytes.size();
  return local_mad.kind == LocalMad::Kind::kRevocation ||
         (has_packet && shm::bytes_of(local_mad.envelope.header.is_grh).front() <= std::byte{1});
}

}  // namespace

MadRelay::MadRelay(PeerId peer_id)
    : poller_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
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

bool MadRelay::post(PeerId to, const LocalMad& local_mad) {
  if (const auto known = outbound_.find(to); known != outbound_.end()) {
    Outbound& link = known->second;
    if (link.waiting.size() < kMostWaitingMads) link.waiting.push_back(local_mad);
    if (send_waiting(link)) {
      if (!link.waiting.empty()) watch(EPOLL_CTL_MOD, link.socket, EPOLLOUT);
      return true;
    }
    watch(EPOLL_CTL_DEL, link.socket, 0);
    outbound_.erase(known);  // Another process may have the peer id by now.
  }
  Fd socket = shm::dial(relay_name_of(to));
  if (!socket || !shm::is_same_user(socket) || !shm::send_message(socket, shm::bytes_of(local_mad))) return false;
  watch(EPOLL_CTL_ADD, socket, 0);
  outbound_[to].socket = std::move(socket);
  return true;
}

void MadRelay::read(Inbound& link, const Handler& handle) {
  LocalMad local_mad{};
  for (int count = 0; count < kLocalMadsPerTurn; ++count) {
    const ssize_t size = recv(link.socket.get(), &local_mad, sizeof local_mad, 0);
    if (size < 0 && errno == EAGAIN) return;
    if (size != sizeof local_mad || !is_well_formed(local_mad)) {
      auto mads_at_death = std::move(link.mads_at_death);
      watch(EPOLL_CTL_DEL, link.socket, 0);
      inbound_.erase(link.socket.get());
      for (auto& [key, mad_at_death] : mads_at_death) handle(mad_at_death);
      return;
    }
    switch (local_mad.kind) {
      case LocalMad::Kind::kAtDeath: link.mads_at_death[local_mad.key] = local_mad; break;
      case LocalMad::Kind::kRevocation: link.mads_at_death.erase(local_mad.key); break;
      default: handle(local_mad);
    }
  }
}

// One socket at a time, since a handler may close another.
void MadRelay::serve(const Handler& handle) {
  epoll_event event{};
  if (epoll_wait(poller_.get(), &event, 1, 0) != 1) return;
  const int fd = event.data.fd;
  if (fd == listener_.get()) {
    Fd socket = shm::accept_own_user(listener_);
    if (!socket) return;
    watch(EPOLL_CTL_ADD, socket, EPOLLIN);
    Inbound& link = inbound_[socket.get()];
    link.socket = std::move(socket);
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
