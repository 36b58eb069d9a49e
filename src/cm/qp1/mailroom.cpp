#include "cm/qp1/mailroom.h"

#include <fmt/format.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>

#include "shm/local_socket.h"

namespace uroce::cm {
namespace {

// For a process that is stopped, or flooded. Past this, letters are lost as packets would be.
constexpr size_t kMostWaitingLetters = 4096;
constexpr int kLettersPerTurn = 64;

std::string mailbox_of(Slot slot) { return fmt::format("qp1-v1/{}", index_of(slot)); }

bool is_well_formed(const Letter& letter) {
  const bool has_packet = letter.size >= proto::kBthBytes + proto::kIcrcBytes && letter.size <= letter.bytes.size();
  return letter.kind == Letter::Kind::kRevocation ||
         (has_packet && shm::bytes_of(letter.envelope.header.is_grh).front() <= std::byte{1});
}

}  // namespace

Mailroom::Mailroom(Slot slot)
    : poller_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")), listener_(shm::listen_as(mailbox_of(slot))) {
  if (!listener_) throw std::system_error(EADDRINUSE, std::generic_category(), "the mailbox of QP1");
  watch(EPOLL_CTL_ADD, listener_, EPOLLIN);
}

void Mailroom::watch(int operation, const Fd& socket, uint32_t events) const {
  epoll_event event{events, {.fd = socket.get()}};
  checked(epoll_ctl(poller_.get(), operation, socket.get(), &event), "epoll_ctl");
}

// False if the other side is gone.
bool Mailroom::send_waiting(Outbound& link) const {
  for (; !link.waiting.empty(); link.waiting.pop_front()) {
    if (!shm::send_message(link.socket, shm::bytes_of(link.waiting.front()))) return errno == EAGAIN;
  }
  return true;
}

bool Mailroom::post(Slot to, const Letter& letter) {
  if (const auto known = outbound_.find(to); known != outbound_.end()) {
    Outbound& link = known->second;
    if (link.waiting.size() < kMostWaitingLetters) link.waiting.push_back(letter);
    if (send_waiting(link)) {
      if (!link.waiting.empty()) watch(EPOLL_CTL_MOD, link.socket, EPOLLOUT);
      return true;
    }
    watch(EPOLL_CTL_DEL, link.socket, 0);
    outbound_.erase(known);  // Another process may have the slot by now.
  }
  Fd socket = shm::dial(mailbox_of(to));
  if (!socket || !shm::is_same_user(socket) || !shm::send_message(socket, shm::bytes_of(letter))) return false;
  watch(EPOLL_CTL_ADD, socket, 0);
  outbound_[to].socket = std::move(socket);
  return true;
}

void Mailroom::read(Inbound& link, const Handler& handle) {
  Letter letter{};
  for (int count = 0; count < kLettersPerTurn; ++count) {
    const ssize_t size = recv(link.socket.get(), &letter, sizeof letter, 0);
    if (size < 0 && errno == EAGAIN) return;
    if (size != sizeof letter || !is_well_formed(letter)) {
      auto wills = std::move(link.wills);
      watch(EPOLL_CTL_DEL, link.socket, 0);
      inbound_.erase(link.socket.get());
      for (auto& [key, will] : wills) handle(will);
      return;
    }
    switch (letter.kind) {
      case Letter::Kind::kWill: link.wills[letter.key] = letter; break;
      case Letter::Kind::kRevocation: link.wills.erase(letter.key); break;
      default: handle(letter);
    }
  }
}

// One socket at a time, since a handler may close another.
void Mailroom::serve(const Handler& handle) {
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
