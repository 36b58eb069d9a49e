// Which user has which peer id. Besides its user's name for the id, a process takes the host's, at which it also
// listens for other users' packets. The kernel tells a caller who listens, so nobody can claim to be someone else.
#pragma once

#include <atomic>
#include <optional>

#include "base/clock.h"
#include "base/ids.h"
#include "shm/local_socket.h"

namespace uroce::shm {

struct HostName {
  Fd listener;  // Empty if another user has the name.
  Fd mark;      // Then this tells third users that the peer id is not that user's alone.
};
HostName take_host_name(PeerId peer_id);
HostName contest_host_name(PeerId peer_id);

// The network namespace's own file. Any process can hold read locks on its bytes, and find those of others.
Fd open_namespace_file();
// The top 12 bits of an offset say what a byte is for. The connection manager's ports have all lower values.
inline constexpr uint64_t kRangeOfMarks = 4094;
inline constexpr uint64_t kRangeOfCounts = 4095;
inline constexpr int kRangeShift = 51;

// Empty unless that user's process has the name.
Fd dial_other_user(PeerId peer_id, OtherUser user) noexcept;
// kNone if it is our own user's, nobody's, or that of two users.
OtherUser other_user_with(PeerId peer_id) noexcept;
// Of the process at the other end, which says that it has this peer id. kNone if that is a lie, or if it is our own
// user.
OtherUser identify(const Fd& socket, PeerId claimed) noexcept;
// Whether a message from `sender` that names this peer id as its own would be posing as another user.
bool is_someone_elses(PeerId peer_id, OtherUser sender) noexcept;

// How many sockets of one kind another user may have us hold, so that the program keeps descriptors for itself.
size_t most_sockets_per_user();

// For the data path: remembers a peer id's user for a moment.
class RecentUsers {
 public:
  OtherUser known(PeerId peer_id) noexcept;
  OtherUser look_up(PeerId peer_id) noexcept;
  void forget(PeerId peer_id) noexcept { entries_[index_of(peer_id)].user = OtherUser::kNone; }

 private:
  struct Entry {
    std::atomic<OtherUser> user;
    std::atomic<Instant> until;
  };
  std::array<Entry, kPeerIdCount> entries_{};
};

}  // namespace uroce::shm
