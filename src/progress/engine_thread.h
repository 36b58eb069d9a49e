// The one thread that uroce adds to a program. It sleeps until a descriptor or its alarm wakes it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "base/clock.h"
#include "base/spinlock.h"
#include "base/system.h"

namespace uroce::progress {

// Of a timerfd.
void set_timer(const Fd& timer, Instant deadline) noexcept;

class EngineThread : Immovable {
 public:
  using Handler = std::function<void()>;

  // Handlers run with `control` held, so whoever holds it knows that this thread writes to nothing.
  explicit EngineThread(std::mutex& control);

  // `on_start` runs first, on the new thread.
  void start(Handler on_start, Handler on_alarm);

  // Any thread may watch. Only a handler may forget, which it must do before the descriptor is closed.
  void watch(const Fd& fd, Handler on_readable);
  void forget(const Fd& fd);
  void mute(const Fd& fd, bool muted) noexcept;

  // From a handler: the next event is so near that sleeping until then would cost its sender more than it saves.
  void stay_awake_until(Instant deadline) {
    if (deadline > crowded_until_) awake_until_ = deadline;
  }

  // Costs a system call only if the alarm is not already due by then.
  void wake_by(Instant deadline) noexcept {
    if (deadline < alarm_at_.load()) set_alarm(deadline);
  }

 private:
  void run();
  void sleep_if_crowded();
  void set_alarm(Instant deadline) noexcept;

  std::mutex& control_;
  Fd poller_;
  Fd alarm_;
  Handler on_start_;
  Instant awake_until_{};
  Instant crowded_until_{};
  long preemptions_ = 0;
  Spinlock lock_;
  std::atomic<Instant> alarm_at_ = kNever;
  std::unordered_map<int, Handler> handlers_;
};

}  // namespace uroce::progress
