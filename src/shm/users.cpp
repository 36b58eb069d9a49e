#include "shm/users.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>

namespace uroce::shm {
namespace {

constexpr const char* kNamespaceFile = "/proc/thread-self/ns/net";

// Short enough to need no allocation.
std::string host_name_of(PeerId peer_id) { return fmt::format("peer-v1/{}", index_of(peer_id)); }

struct flock mark_of(PeerId peer_id, short type) {
  return {type, SEEK_SET, static_cast<off_t>(kRangeOfMarks << kRangeShift | 2 * index_of(peer_id)), 1, 0};
}

bool is_contested(PeerId peer_id) {
  auto mark = mark_of(peer_id, F_WRLCK);
  return syscall(SYS_fcntl, open_uncancelled(kNamespaceFile, O_RDONLY).get(), F_OFD_GETLK, &mark) != 0 ||
         mark.l_type != F_UNLCK;
}

Fd dial_host_name(PeerId peer_id) { return dial(host_name_of(peer_id), kEveryUser); }

OtherUser unless_ours(uid_t user) { return user == first_user() ? OtherUser::kNone : other_user(user); }

}  // namespace

HostName take_host_name(PeerId peer_id) { return {listen_as(host_name_of(peer_id), kEveryUser), {}}; }

HostName contest_host_name(PeerId peer_id) {
  Fd file = open_namespace_file();
  const auto mark = mark_of(peer_id, F_RDLCK);
  checked(fcntl(file.get(), F_OFD_SETLK, &mark), "marking a peer id");
  return {{}, std::move(file)};
}

Fd open_namespace_file() {
  Fd file = open_uncancelled(kNamespaceFile, O_RDONLY);
  checked(file.get(), kNamespaceFile);
  return file;
}

Fd dial_other_user(PeerId peer_id, OtherUser user) noexcept {
  Fd socket = dial_host_name(peer_id);
  if (!socket || user_at(socket) == uid_of(user)) return socket;
  errno = ECONNREFUSED;
  return {};
}

OtherUser other_user_with(PeerId peer_id) noexcept {
  const Fd holder = dial_host_name(peer_id);
  const OtherUser user = holder ? unless_ours(user_at(holder)) : OtherUser::kNone;
  return user != OtherUser::kNone && is_contested(peer_id) ? OtherUser::kNone : user;
}

// A process goes by the user who took its name, also if it has called setuid since.
OtherUser identify(const Fd& socket, PeerId claimed) noexcept {
  const Fd holder = dial_host_name(claimed);
  if (!holder) return unless_ours(user_at(socket));  // It has just ended, and its last packets still count.
  const bool is_holder =
      user_at(holder) == user_at(socket) || (pid_at(socket) != 0 && pid_at(holder) == pid_at(socket));
  return is_holder ? unless_ours(user_at(holder)) : OtherUser::kNone;
}

// A name whose queue of callers is full does not tell its user, so it may be anyone's.
bool is_someone_elses(PeerId peer_id, OtherUser sender) noexcept {
  const Fd holder = dial_host_name(peer_id);
  if (!holder && errno != ECONNREFUSED) return true;
  return (holder && user_at(holder) != uid_of(sender)) || is_contested(peer_id);
}

size_t most_sockets_per_user() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return std::min<size_t>(files.rlim_cur / 4, kPeerIdCount * kWireShards * kWireShards);
}

OtherUser RecentUsers::known(PeerId peer_id) noexcept {
  const Entry& entry = entries_[index_of(peer_id)];
  const OtherUser user = entry.user.load(std::memory_order_acquire);
  return user != OtherUser::kNone && Clock::now() < entry.until.load() ? user : OtherUser::kNone;
}

OtherUser RecentUsers::look_up(PeerId peer_id) noexcept {
  constexpr std::chrono::milliseconds kMoment{50};
  if (const OtherUser user = known(peer_id); user != OtherUser::kNone) return user;
  Entry& entry = entries_[index_of(peer_id)];
  const OtherUser user = other_user_with(peer_id);
  entry.user = user;
  entry.until = Clock::now() + kMoment;
  return user;
}

}  // namespace uroce::shm
