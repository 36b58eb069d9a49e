// Decides whether a path that a program uses leads to one of the device's files, which the kernel does not have.
#pragma once

#include <fcntl.h>

#include <cerrno>
#include <optional>
#include <type_traits>

#include "abi/interposer/interpose.h"
#include "inspect/device/sysfs.h"

namespace uroce::interposer {

using verbs::SysfsEntry;
using Kind = SysfsEntry::Kind;

// A path as the *at calls take it.
struct PathAt {
  int directory;
  const char* path;
  int flags = 0;  // AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH count.
};

// Whether the kernel could give an answer that is wrong, and not only miss the file.
bool must_look_first(PathAt at);
// Empty if the path has nothing to do with us, which takes no lock and no allocation to find. Leaves errno alone.
std::optional<SysfsEntry> find_entry(PathAt at);
// Whether a walk that starts here can reach a file of ours.
bool is_under_sys_or_dev(const char* path);

template <class Result>
Result fail_with(int error) {
  errno = error;
  if constexpr (std::is_pointer_v<Result>) {
    return nullptr;
  } else {
    return -1;
  }
}

template <class Result>
bool is_failure(Result result) {
  if constexpr (std::is_pointer_v<Result>) {
    return result == nullptr;
  } else {
    return result < 0;
  }
}

// Calls `real` with a path that the kernel can follow, or `ours` with an entry that it cannot. Nearly every path goes
// to the kernel first, so a file that exists costs no more than it does without uroce. `creates` is as O_CREAT.
template <class Real, class Ours>
auto with_path(PathAt at, Real real, Ours ours, bool creates = false) {
  using Result = decltype(real(at.path));
  const int errno_before = errno;
  std::optional<Result> answer;
  if (!must_look_first(at)) {
    answer = real(at.path);
    if (!is_failure(*answer) || (errno != ENOENT && errno != ENOTDIR)) return *answer;
  }
  const auto entry = find_entry(at);
  if (!entry) return answer ? *answer : real(at.path);
  errno = errno_before;
  switch (entry->kind) {
    case Kind::kError: return fail_with<Result>(creates && entry->last_name_is_missing ? EACCES : entry->error);
    case Kind::kReal:
    case Kind::kMerged: return real(entry->path.c_str());
    default: return static_cast<Result>(ours(*entry));
  }
}

}  // namespace uroce::interposer
