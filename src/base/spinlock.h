#pragma once

#include <sched.h>

#include <atomic>

namespace uroce {

// Guards the data path among the threads of one process. Never placed in shared memory.
class Spinlock {
 public:
  bool try_lock() noexcept { return !held_.exchange(true, std::memory_order_acquire); }
  void lock() noexcept {
    if (!try_lock()) [[unlikely]]
      wait();
  }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::cold, gnu::noinline]] void wait() noexcept {
    constexpr int kSpinsBeforeYield = 200;  // The holder may be waiting for this very core.
    for (int spins = 0; held_.load(std::memory_order_relaxed) || !try_lock(); ++spins) {
      if (spins >= kSpinsBeforeYield) sched_yield();
    }
  }

  std::atomic<bool> held_ = false;
};

}  // namespace uroce
