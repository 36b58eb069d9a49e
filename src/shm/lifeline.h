#pragma once

#include <linux/futex.h>

#include <atomic>

#include "base/linux_abi.h"
#include "base/system.h"

namespace uroce::shm {

// A word of shared memory that the kernel marks when its process dies or execs: a robust futex, held for good.
// A mapping outlives its owner, so peers read this before each request, with no system call.
class Lifeline {
 public:
  // What the kernel follows to find the word. It holds pointers, so it stays in private memory.
  struct Holder {
    robust_list_head head;
    robust_list entry;
  };

  // By a thread that lasts as long as the device is open, and locks no robust mutex.
  void hold(Holder& holder) {
    holder.head = {{&holder.entry}, static_cast<long>(address_of(&word_) - address_of(&holder.entry)), nullptr};
    holder.entry.next = &holder.head.list;
    word_ = static_cast<uint32_t>(kernel_thread_id());
    syscall(SYS_set_robust_list, &holder.head, sizeof holder.head);
  }
  // A word that has been scribbled on would never be marked, so that counts as death too.
  bool is_held_by(pid_t thread) const { return word_.load(std::memory_order_relaxed) == static_cast<uint32_t>(thread); }

 private:
  std::atomic<uint32_t> word_;
};

}  // namespace uroce::shm
