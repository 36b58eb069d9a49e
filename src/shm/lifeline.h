#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>

namespace uroce::shm {

// A word of shared memory that the kernel marks when its process dies or execs: a robust futex, held for good.
// A mapping outlives its owner, so peers read this before each request, with no system call.
class Lifeline {
 public:
  // Called by a thread that lives as long as the process and locks no robust mutex.
  void hold() {
    head_ = {{&entry_}, static_cast<long>(offsetof(Lifeline, word_) - offsetof(Lifeline, entry_)), nullptr};
    entry_.next = &head_.list;
    word_ = static_cast<uint32_t>(gettid());
    syscall(SYS_set_robust_list, &head_, sizeof head_);
  }
  bool alive() const { return (word_.load(std::memory_order_relaxed) & FUTEX_OWNER_DIED) == 0; }

 private:
  robust_list_head head_;
  robust_list entry_;
  std::atomic<uint32_t> word_;
};

}  // namespace uroce::shm
