#include "shm/rendezvous.h"

#include <sys/socket.h>

#include <string>

namespace uroce::shm {
namespace {

// This layout never changes, so that any two builds can tell that they differ.
struct GreetingBytes {
  uint64_t build;
  uint64_t peer_id;
};

}  // namespace

Listener claim_peer_id() {
  adopt_user();
  const uint64_t start = random_bits() % kPeerIdCount;  // So that a dead process's QP numbers rarely return soon.
  for (size_t tried = 0; tried < kPeerIdCount - 1; ++tried) {
    const size_t peer_id = 1 + (start + tried) % (kPeerIdCount - 1);
    if (Fd socket = listen_as(std::to_string(peer_id))) return {static_cast<PeerId>(peer_id), std::move(socket)};
  }
  throw std::system_error(EBUSY, std::generic_category(), "255 processes of this user already have the device open");
}

Fd dial(PeerId peer_id) { return dial(std::to_string(index_of(peer_id))); }

bool send_greeting(const Fd& socket, uint64_t build, PeerId peer_id, std::span<const int> files) {
  const GreetingBytes greeting{build, index_of(peer_id)};
  return send_message(socket, bytes_of(greeting), files);
}

std::optional<Greeting> receive_greeting(const Fd& socket) {
  GreetingBytes greeting{};
  auto files = receive_message(socket, bytes_of(greeting));
  if (!files) return std::nullopt;
  return Greeting{greeting.build, static_cast<PeerId>(greeting.peer_id), std::move(*files), pid_at(socket)};
}

void ring(const Fd& socket) noexcept {
  constexpr char kByte = 0;  // If the socket is full, a ring is pending anyway.
  send_message(socket, bytes_of(kByte));
}

bool absorb_rings(const Fd& socket) {
  char byte = 0;
  ssize_t size = 0;
  do {
    size = recv(socket.get(), &byte, 1, 0);
  } while (size > 0);
  return size < 0 && errno == EAGAIN;
}

}  // namespace uroce::shm
