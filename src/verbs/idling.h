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
  // `doze` sleeps for at most the time that it is given, and ends when the poll may find something.
  template <class Doze>
  void before_poll(Doze doze) noexcept {
    if (empty_polls_.load(std::memory_order_relaxed) < patience_.load(std::memory_order_relaxed)) [[likely]]
      return;
    if (yield()) doze(next_doze());
    resumed_.store(Clock::now(), std::memory_order_relaxed);
  }

  void after_poll(bool found, bool made_system_call) noexcept {
    const uint32_t empty_polls =
        found ? 0 : empty_polls_.load(std::memory_order_relaxed) + (made_system_call ? kPollsPerSystemCall : 1);
    empty_polls_.store(empty_polls, std::memory_order_relaxed);
    if (found) dozes_.store(0, std::memory_order_relaxed);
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
  static constexpr std::chrono::microseconds kLongYield{50};
  static constexpr std::chrono::microseconds kLongestBusyPoll{2};

  // Not everything ends a doze, so it is never long beside the wait so far.
  Duration next_doze() noexcept {
    constexpr uint8_t kMostDoublings = 4;
    const uint8_t dozes = dozes_.load(std::memory_order_relaxed);
    dozes_.store(std::min<uint8_t>(dozes + 1, kMostDoublings), std::memory_order_relaxed);
    return std::chrono::microseconds{1000} * (1 << dozes);
  }

  // Yielding leaves each of many pollers the same share of a core as the one thread that has work. So this is true if
  // the program does nothing but poll, and others have kept the core for long.
  [[gnu::noinline]] bool yield() noexcept {
    const Instant began = Clock::now();
    const bool was_busy_polling =
        began - resumed_.load(std::memory_order_relaxed) < kLongestBusyPoll * patience_.load(std::memory_order_relaxed);
    if (was_busy_polling) busy_polled_.store(true, std::memory_order_relaxed);
    sched_yield();
    const Duration away = Clock::now() - began;
    patience_.store(away > kLongestLoneYield ? kPatienceInCompany : kPatienceAlone, std::memory_order_relaxed);
    empty_polls_.store(0, std::memory_order_relaxed);
    return was_busy_polling && away > kLongYield;
  }

  std::atomic<uint32_t> empty_polls_ = 0;
  std::atomic<uint32_t> patience_ = kPatienceAlone;
  std::atomic<Instant> resumed_{};
  std::atomic<uint8_t> dozes_ = 0;
  std::atomic<bool> busy_polled_ = false;
  std::atomic<bool> waiting_ = false;
};

}  // namespace uroce::verbs
