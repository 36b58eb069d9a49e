// A descriptor from which one read succeeds for each event. The program may poll it, or make it non-blocking.
#pragma once

#include <sys/eventfd.h>
#include <sys/uio.h>

#include "base/system.h"

namespace uroce {

class EventCounter {
 public:
  int descriptor() const { return fd_.get(); }
  void close() { fd_ = {}; }
  void add() const {
    const uint64_t one = 1;
    write_uncancelled(descriptor(), &one, sizeof one);
  }
  // Never waits, since a reader may have been first.
  void take_back() const {
    uint64_t one = 0;
    const iovec into{&one, sizeof one};
    preadv2(descriptor(), &into, 1, -1, RWF_NOWAIT);
  }

 private:
  Fd fd_{checked(eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC), "eventfd")};
};

}  // namespace uroce
