#pragma once

#include "base/system.h"
#include "mem/areas.h"

namespace uroce::mem {

// While it lives, other threads' stores into a range of anonymous pages wait. Uses userfaultfd write protection.
class WriteGuard {
 public:
  explicit WriteGuard(Range pages) noexcept;
  bool holds() const { return holds_; }

 private:
  Fd faults_;  // Closing it wakes the threads that wait.
  bool holds_ = false;
};

}  // namespace uroce::mem
