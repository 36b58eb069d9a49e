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

  void after_poll(bool found, bool made_system_call) noexcept {
    const uint32_t empty_polls =
        found ? 0 : empty_polls_.load(std::memory_order_relaxed) + (made_system_call ? kPollsPerSystemCall : 1);
    empty_polls_.store(empty_polls, std::memory_order_relaxed);
    if (found || empty_polls >= kSpinning) waiting_.store(!found, std::memory_order_relaxed);
  }

  // Whether the program has been seen polling in a tight loop since its last known pause, and is finding nothing.
  bool is_spinning() const {
    return busy_polled_.load(std::memory_order_relaxed) && waiting_.load(std::memory_order_relaxed);
  }
  void note_pause() noexcept { busy_polled_.store(false, std::memory_order_relaxed); }

 private:
  static constexpr uint32_t kSpinning = 8;
  static constexpr uint32_t kPollsPerSystemCall = 16;
  static constexpr uint32_t kPatienceAlone = 1024;
  static constexpr uint32_t kPatienceInCompany = 64;
  // A yield that takes longer has let another thread run.
  static constexpr std::chrono::nanoseconds kLongestLoneYield{1500};
  static constexpr std::chrono::microseconds kLongestBusyPoll{2};

  [[gnu::noinline]] void yield() noexcept {
    const Instant began = Clock::now();
    if (began - resumed_.load(std::memory_order_relaxed) < kLongestBusyPoll * patience_.load(std::memory_order_relaxed))
      busy_polled_.store(true, std::memory_order_relaxed);
    sched_yield();
    const Instant ended = Clock::now();
    resumed_.store(ended, std::memory_order_relaxed);
    patience_.store(ended - began > kLongestLoneYield ? kPatienceInCompany : kPatienceAlone, std::memory_order_relaxed);
    empty_polls_.store(0, std::memory_order_relaxed);
  }

  std::atomic<uint32_t> empty_polls_ = 0;
  std::atomic<uint32_t> patience_ = kPatienceAlone;
  std::atomic<Instant> resumed_{};
  std::atomic<bool> busy_polled_ = false;
  std::atomic<bool> waiting_ = false;
};

}  // namespace uroce::verbs
