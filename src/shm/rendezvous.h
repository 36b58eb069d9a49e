// How the processes of one user find each other, with no daemon and no file.
// Each listens on an abstract Unix socket named after the user and its slot; the kernel frees it when the process dies.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <vector>

#include "base/ids.h"
#include "shm/local_socket.h"

namespace uroce::shm {

struct Listener {
  PeerId peer_id;
  Fd socket;
};
Listener claim_peer_id();

// Never blocks. Empty if nobody holds the slot.
Fd dial(PeerId peer_id);

// Each side's first message.
struct Greeting {
  uint64_t build;
  PeerId peer_id;
  std::vector<Fd> files;
  pid_t pid;  // 0 if the sender is in a PID namespace that we cannot see into.
};

bool send_greeting(const Fd& socket, uint64_t build, PeerId peer_id, std::span<const int> files);

// Empty if the other side hung up or sent something else.
std::optional<Greeting> receive_greeting(const Fd& socket);

// After the greetings, a message means only "look at your shared memory".
void ring(const Fd& socket) noexcept;
// False once the other side is gone.
bool absorb_rings(const Fd& socket);

}  // namespace uroce::shm
