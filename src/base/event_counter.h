// A descriptor from which one read succeeds for each event. The program may poll it, or make it non-blocking.
#pragma once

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
    return preadv2(descriptor(), &into, 1, -1, RWF_NOWAIT) > 0;
  }

 private:
  Fd fd_{checked(eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC), "eventfd")};
};

}  // namespace uroce
