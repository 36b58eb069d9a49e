// Non-blocking abstract Unix sockets among the processes of one host. The kernel frees a name when its holder dies.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/system.h"

namespace uroce::shm {

// Names belong to the user that this process was when it last called this, so a later setuid does not move it.
void adopt_user();
uid_t first_user();

// Each user has their own names. These are the host's, which any user may take.
inline constexpr auto kEveryUser = static_cast<uid_t>(-1);

// Each is empty if the name is taken, or if nobody has it.
Fd listen_as(std::string_view name, uid_t user = first_user());
Fd dial(std::string_view name, uid_t user = first_user()) noexcept;
// These two take the name as it is, whatever this process's isolation. The first is for every user.
Fd listen_outside_isolation(std::string_view name);
Fd dial_outside_isolation(std::string_view name, uid_t user) noexcept;
Fd accept_any_user(const Fd& listener);
// Empty if the caller is another user.
Fd accept_own_user(const Fd& listener);

// A name that only says something by being there. Asking after it needs nothing of its holder.
Fd hold_name(std::string_view name);
bool is_name_held(std::string_view name);

bool is_same_user(const Fd& socket);
// A listener keeps the credentials that it began with, though its process may have given them up.
bool is_still_our_user(const Fd& socket);
uid_t user_at(const Fd& socket);
// 0 for a process in a PID namespace that we cannot see into.
pid_t pid_at(const Fd& socket);

bool send_message(const Fd& socket, std::span<const std::byte> bytes, std::span<const int> files = {}) noexcept;
struct Received {
  enum class Outcome : uint8_t { kMessage, kNothingYet, kHungUp };  // A message of another size counts as hanging up.
  Outcome outcome;
  std::vector<Fd> files;
  bool files_lost = false;  // For want of descriptors.
};
Received receive(const Fd& socket, std::span<std::byte> bytes);
// Gives the files that came with it. Empty if the other side hung up, or sent a message of another size.
std::optional<std::vector<Fd>> receive_message(const Fd& socket, std::span<std::byte> bytes);

// The kernel discards any descriptors that come with it.
Received::Outcome receive_only_bytes(const Fd& socket, std::span<std::byte> bytes);

bool becomes_readable(const Fd& socket, int milliseconds);
bool has_hung_up(const Fd& socket);

template <class T>
auto bytes_of(T& value) {
  if constexpr (std::is_const_v<T>) {
    return std::as_bytes(std::span{&value, 1});
  } else {
    return std::as_writable_bytes(std::span{&value, 1});
  }
}

}  // namespace uroce::shm
