#include "inspect/hooks/sleepers.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>

#include <filesystem>
#include <sstream>

#include "base/linux_abi.h"
#include "mem/copy.h"

namespace uroce::inspect {
namespace {

std::string text_of(const std::string& path) {
  const Fd file = open_uncancelled(path.c_str(), O_RDONLY);
  std::string text;
  std::array<char, 4096> part{};
  for (long size = 0; (size = syscall(SYS_read, file.get(), part.data(), part.size())) > 0;)
    text.append(part.data(), size);
  return text;
}

// The thread may have woken and gone on since.
template <class T>
std::optional<T> argument_at(uint64_t address) {
  T value{};
  const mem::Copied copied = mem::force_copy(reinterpret_cast<std::byte*>(&value), pointer_to(address), sizeof value);
  return address != 0 && copied == mem::Copied::kAll ? std::optional{value} : std::nullopt;
}

bool is_polled_for(int descriptor, uint64_t entries, uint64_t count) {
  for (uint64_t index = 0; index < count; ++index) {
    const auto entry = argument_at<pollfd>(entries + index * sizeof(pollfd));
    if (!entry || entry->fd == descriptor) return entry.has_value();
  }
  return false;
}

bool is_selected_for(int descriptor, uint64_t count, uint64_t reading) {
  if (static_cast<uint64_t>(descriptor) >= count || reading == 0) return false;
  return (argument_at<uint8_t>(reading + descriptor / 8).value_or(0) >> descriptor % 8 & 1) != 0;
}

bool is_in_epoll_set(int descriptor, uint64_t set) {
  return text_of(fmt::format("/proc/thread-self/fdinfo/{}", set)).find(fmt::format("tfd: {:8} ", descriptor)) !=
         std::string::npos;
}

// `call` is a thread's line of /proc: the number of its system call, and the arguments.
bool waits_for(int descriptor, const std::string& call) {
  long number = -1;
  uint64_t first = 0;
  uint64_t second = 0;
  if (!(std::istringstream{call} >> number >> std::hex >> first >> second)) return false;
  switch (number) {
    case SYS_read: return first == static_cast<uint64_t>(descriptor);
#ifdef __x86_64__
    case SYS_poll: return is_polled_for(descriptor, first, second);
    case SYS_select: return is_selected_for(descriptor, first, second);
    case SYS_epoll_wait: return is_in_epoll_set(descriptor, first);
#endif
    case SYS_ppoll: return is_polled_for(descriptor, first, second);
    case SYS_pselect6: return is_selected_for(descriptor, first, second);
    case SYS_epoll_pwait:
    case SYS_epoll_pwait2: return is_in_epoll_set(descriptor, first);
    default: return false;
  }
}

}  // namespace

bool is_any_thread_asleep_on(int descriptor) {
  std::error_code unknown;
  for (std::filesystem::directory_iterator thread{"/proc/self/task", unknown}; thread != end(thread);
       thread.increment(unknown)) {
    if (waits_for(descriptor, text_of(thread->path() / "syscall"))) return true;
  }
  return false;
}

}  // namespace uroce::inspect
