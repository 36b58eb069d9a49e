// How the processes of one user find each other, with no daemon and no file. Each listens on an abstract Unix socket
// named after the user and its peer id; the kernel frees it when the process dies.
#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "base/ids.h"
#include "shm/local_socket.h"
#include "shm/users.h"

namespace uroce::shm {

// Raise it with any change to what two processes share: the layout, the notes, or the meaning of either.
inline constexpr uint64_t kLayoutVersion = 8;

struct Listener {
  PeerId peer_id;
  Fd socket;
  HostName host_name;
};
// One that no other user has, as long as there is any.
Listener claim_peer_id();

// Never blocks. Empty, with errno set, if nobody holds the peer id or there is no descriptor.
Fd dial(PeerId peer_id) noexcept;

// Each side's first message. The caller's comes with its files too, so it can be reached if it is then stopped.
struct Greeting {
  uint64_t version;
  ProcessId process;
  std::vector<Fd> files;
  bool files_lost;  // For want of descriptors.
};
bool send_greeting(const Fd& socket, ProcessId process, std::span<const int> files) noexcept;
// Empty if the other side hung up or sent something else.
std::optional<Greeting> receive_greeting(const Fd& socket);

// What follows the greetings.
struct Note {
  enum class Kind : uint32_t {
    kDoorbell,       // Look at your pending events.
    kWantFiles,      // Those of your greeting found no descriptors here.
    kFiles,          // Comes with them.
    kWantRing,       // For my shard `subject`.
    kRing,           // For your shard `subject`: its index and its Offset.
    kServe,          // The ring with index `subject` has entries.
    kStayAwake,      // It will have more.
    kWantChannel,    // The descriptor of completion channel `subject`.
    kChannel,        // Comes with that descriptor.
    kChannelClosed,  // Close it.
    kFileWithdrawn,  // Unmap the file with serial `subject`.
    kAtomic,         // A ProxiedAtomic from my shard `subject`.
    kAtomicDone,     // For your shard `subject`: its ticket, whether it succeeded, and the value found.
    kAccess,         // A RemoteAccess that my shard `subject` is about to make, and its ticket.
    kAccessHeard,    // Its ticket is in your ReaderEpoch.
  };
  Kind kind;
  uint32_t subject = 0;
  std::array<uint64_t, 6> details{};
};
// False if the socket is full.
bool send_note(const Fd& socket, const Note& note, std::span<const int> files = {}) noexcept;

// Processes that send to multicast groups or join them hold a second name, so that they need not contact the rest.
Fd listen_for_multicast(PeerId peer_id);
bool takes_part_in_multicast(PeerId peer_id);

}  // namespace uroce::shm
