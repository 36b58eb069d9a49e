#include "base/event_counter.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

#include <array>
#include <vector>

namespace uroce {
namespace {

bool take_one(const Fd& counter) {
  uint64_t one = 0;
  const iovec into{&one, sizeof one};
  if (preadv2(counter.get(), &into, 1, -1, RWF_NOWAIT) > 0) return true;
  if (errno != EOPNOTSUPP && errno != ENOSYS) return false;
  // Before Linux 5.8 there is only the descriptor's own flag. A read that begins in this instant may see it too.
  const int flags = fcntl(counter.get(), F_GETFL);
  fcntl(counter.get(), F_SETFL, flags | O_NONBLOCK);
  const bool taken = syscall(SYS_read, counter.get(), &one, sizeof one) > 0;
  fcntl(counter.get(), F_SETFL, flags);
  return taken;
}

}  // namespace

EventCounter::EventCounter(Kind kind) {
  if (kind == Kind::kCount) {
    fd_ = Fd{checked(eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC), "eventfd")};
  } else {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "pipe2");
    fd_ = Fd{ends[0]};
    const Fd write_only{ends[1]};
    inlet_ = open_uncancelled(fmt::format("/proc/thread-self/fd/{}", ends[1]).c_str(), O_RDWR | O_NONBLOCK);
    checked(inlet_.get(), "opening a pipe through /proc");
  }
  OwnDescriptors::let_children_inherit(descriptor());
}

bool EventCounter::has_unread() const {
  pollfd readable{descriptor(), POLLIN, 0};
  timespec no_time{};
  return syscall(SYS_ppoll, &readable, 1, &no_time, nullptr, 0) > 0;
}

bool EventCounter::take_back(uint64_t record) const {
  if (!inlet_) return take_one(fd_);
  std::vector<uint64_t> others;
  uint64_t found = 0;
  while (syscall(SYS_read, inlet_.get(), &found, sizeof found) > 0 && found != record)
    others.push_back(std::exchange(found, 0));
  for (const uint64_t other : others) add(other);
  return found == record;
}

}  // namespace uroce
