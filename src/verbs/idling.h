// What a run of empty polls calls for. The thread that would fill the CQ may be waiting for our core.
#pragma once

#include <sched.h>

#include <atomic>

#include "base/clock.h"

namespace uroce::verbs {

class Idling {
 public:
  // We yield before looking, so that "empty" is never old news: a program that then finds the peer's disconnection
  // would destroy the QP with its last message unread.
  void before_poll() noexcept {
    if (empty_polls_.load(std::memory_order_relaxed) >= patience_.load(std::memory_order_relaxed)) [[unlikely]]
      yield();
  }

  // True at the poll that shows the program to be spinning.
  bool after_poll(bool found, bool made_system_call) noexcept {
    const uint32_t before = empty_polls_.load(std::memory_order_relaxed);
    const uint32_t now = found ? 0 : before + (made_system_call ? kPollsPerSystemCall : 1);
    empty_polls_.store(now, std::memory_order_relaxed);
    return before < kSpinning && now >= kSpinning;
  }

 private:
  static constexpr uint32_t kSpinning = 8;
  static constexpr uint32_t kPollsPerSystemCall = 16;
  static constexpr uint32_t kPatienceAlone = 1024;
  static constexpr uint32_t kPatienceInCompany = 64;
  // A yield that takes longer has let another thread run.
  static constexpr std::chrono::nanoseconds kLongestLoneYield{1500};

  [[gnu::noinline]] void yield() noexcept {
    const Instant began = Clock::now();
    sched_yield();
    patience_.store(Clock::now() - began > kLongestLoneYield ? kPatienceInCompany : kPatienceAlone,
                    std::memory_order_relaxed);
    empty_polls_.store(0, std::memory_order_relaxed);
  }

  std::atomic<uint32_t> empty_polls_ = 0;
  std::atomic<uint32_t> patience_ = kPatienceAlone;
};

}  // namespace uroce::verbs
