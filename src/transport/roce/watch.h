// Decides who watches the sockets. A program that is polling reads them itself, and waking the engine thread for
// each packet would only take its core. When it stops polling, the engine thread takes over again.
#pragma once

#include <atomic>

#include "base/clock.h"

namespace uroce::roce {

class Watch {
 public:
  // How often the engine thread looks in on a polling program.
  static constexpr std::chrono::microseconds kCheckEvery{2000};

  // From ibv_poll_cq.
  void note_drive(Instant now) { last_drive_.store(now, std::memory_order_relaxed); }
  void note_poll(bool found) { waiting_.store(!found, std::memory_order_relaxed); }
  // From ibv_req_notify_cq.
  void note_sleep() { last_drive_ = Instant{}; }

  bool is_programs() const { return programs_; }
  bool program_is_asleep() const { return last_drive_.load() == Instant{}; }
  bool program_is_near(Instant now) const {
    return now - last_drive_.load(std::memory_order_relaxed) < std::chrono::microseconds{200};
  }

  Instant next_check(Instant now) const {
    return std::max(now, last_drive_.load(std::memory_order_relaxed)) + kCheckEvery;
  }

  // A program that spins on its memory between polls was last seen finding something, and so is not waiting.
  bool program_is_waiting(Instant now) const {
    return waiting_.load(std::memory_order_relaxed) && program_is_near(now);
  }

  // From the engine thread, each time that a packet has woken it.
  bool should_hand_over(bool needless) {
    constexpr int kNeedlessWakes = 4;
    streak_ = needless && !program_is_asleep() ? streak_ + 1 : 0;
    if (streak_ < kNeedlessWakes) return false;
    streak_ = 0;
    return true;
  }
  // True if that was a change.
  bool give_to_program(bool yes) { return programs_.exchange(yes) != yes; }

 private:
  std::atomic<Instant> last_drive_{};
  std::atomic<bool> waiting_ = false;
  std::atomic<bool> programs_ = false;
  int streak_ = 0;
};

}  // namespace uroce::roce
