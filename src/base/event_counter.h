// A descriptor from which one read succeeds for each event. The program may poll it, or make it non-blocking.
#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

#include "base/system.h"

namespace uroce {

class EventCounter {
 public:
  EventCounter() { OwnDescriptors::let_children_inherit(descriptor()); }
  int descriptor() const { return fd_.get(); }
  void close() { fd_ = {}; }
  void add() const { add_to(fd_); }
  // To a copy of the descriptor.
  static void add_to(const Fd& fd) {
    const uint64_t one = 1;
    write_uncancelled(fd.get(), &one, sizeof one);
  }
  // Never waits, since a reader may have been first.
  bool take_back() const {
    uint64_t one = 0;
    const iovec into{&one, sizeof one};
    if (preadv2(descriptor(), &into, 1, -1, RWF_NOWAIT) > 0) return true;
    if (errno != EOPNOTSUPP && errno != ENOSYS) return false;
    // Before Linux 5.8 there is only the descriptor's own flag. A read that begins in this instant may see it too.
    const int flags = fcntl(descriptor(), F_GETFL);
    fcntl(descriptor(), F_SETFL, flags | O_NONBLOCK);
    const bool taken = syscall(SYS_read, descriptor(), &one, sizeof one) > 0;
    fcntl(descriptor(), F_SETFL, flags);
    return taken;
  }

 private:
  Fd fd_{checked(eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC), "eventfd")};
};

}  // namespace uroce
