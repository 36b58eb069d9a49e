#include "shm/rendezvous.h"

#include <fmt/format.h>

#include <string>

namespace uroce::shm {
namespace {

// This layout never changes, so that any two builds can tell that they differ.
struct GreetingBytes {
  uint64_t version;
  uint64_t process;
};

std::string multicast_name(PeerId peer_id) { return fmt::format("multicast/{}", index_of(peer_id)); }

}  // namespace

Listener claim_peer_id() {
  const uint64_t start = random_bits() % kPeerIdCount;  // So that a dead process's QP numbers rarely return soon.
  for (const bool may_share : {false, true}) {
    for (size_t tried = 0; tried < kPeerIdCount - 1; ++tried) {
      const auto peer_id = static_cast<PeerId>(1 + (start + tried) % (kPeerIdCount - 1));
      HostName host_name = take_host_name(peer_id);
      if (!host_name.listener && !may_share) continue;
      Fd socket = listen_as(std::to_string(index_of(peer_id)));
      if (!socket) continue;
      if (!host_name.listener) host_name = contest_host_name(peer_id);
      return {peer_id, std::move(socket), std::move(host_name)};
    }
  }
  throw std::system_error(EBUSY, std::generic_category(), "255 processes of this user already have the device open");
}

Fd dial(PeerId peer_id) noexcept { return dial(std::to_string(index_of(peer_id))); }

bool send_greeting(const Fd& socket, ProcessId process, std::span<const int> files) noexcept {
  const GreetingBytes greeting{kLayoutVersion, static_cast<uint32_t>(process)};
  return send_message(socket, bytes_of(greeting), files);
}

std::optional<Greeting> receive_greeting(const Fd& socket) {
  GreetingBytes greeting{};
  Received received = receive(socket, bytes_of(greeting));
  if (received.outcome != Received::Outcome::kMessage) return std::nullopt;
  return Greeting{greeting.version, static_cast<ProcessId>(greeting.process), std::move(received.files),
                  received.files_lost};
}

bool send_note(const Fd& socket, const Note& note, std::span<const int> files) noexcept {
  return send_message(socket, bytes_of(note), files);
}

Fd listen_for_multicast(PeerId peer_id) { return hold_name(multicast_name(peer_id)); }
bool takes_part_in_multicast(PeerId peer_id) { return is_name_held(multicast_name(peer_id)); }

}  // namespace uroce::shm
