// The thread that uroce adds to a program. It sleeps until a descriptor or its alarm wakes it. Each wire shard but the
// first has another, once a QP sends packets through it.
#pragma once

#include <pthread.h>

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "base/clock.h"
#include "base/ids.h"
#include "base/spinlock.h"
#include "base/system.h"

namespace uroce::progress {

// Of a timerfd.
void set_timer(const Fd& timer, Instant deadline) noexcept;

// While one lives, our threads write to nothing but their stacks.
class AllAsleep : Immovable {
 public:
  AllAsleep();
  ~AllAsleep();
  static void reset_in_child();
};

// Progress never waits for the control path: while a verb holds the control lock, the handlers that need it are put
// off, and the others go on.
enum class Needs : uint8_t { kNothing, kControl };

class EngineThread : Immovable {
 public:
  using Handler = std::function<void()>;
  struct Handlers {
    Handler on_start;               // Runs first, on the new thread.
    Handler on_alarm;               // Has no control lock.
    Handler on_control_alarm;       // Follows each alarm, and each call of want_control, with the lock. Optional.
    std::function<bool()> on_spin;  // Between events while it stays awake. False once it has nothing to wait for.
  };

  EngineThread(ControlMutex& control, size_t wire_shard);
  ~EngineThread() { stop(); }

  void start(Handlers handlers);
  // Returns once the thread has ended.
  void stop();
  bool is_current() const { return thread_pointer_.load(std::memory_order_relaxed) == this_thread(); }
  // The program's main thread has left. This one must then not be all that keeps the process alive.
  void end_with_last_thread() noexcept;
  bool ends_with_last_thread() const { return ends_with_last_thread_; }

  // Any thread may watch. Only a handler may forget, which it must do before the descriptor is closed.
  // A handler that throws is called again after a pause.
  void watch(const Fd& fd, Handler on_readable, Needs needs = Needs::kControl);
  void forget(const Fd& fd);
  void mute(const Fd& fd, bool muted) noexcept;

  // These are for handlers.
  void want_control() { control_wanted_ = true; }
  // The next event is so near that sleeping until then would cost its sender more than it saves.
  void stay_awake_until(Instant deadline) {
    if (deadline > crowded_until_) awake_until_ = deadline;
  }
  // Calls on_spin for as long as that pays, unless other threads have been wanting the core.
  void start_spinning() { spinning_ = Clock::now() > crowded_until_; }
  bool is_crowded() const { return Clock::now() <= crowded_until_; }

  // Costs a system call only if the alarm is not already due by then.
  void wake_by(Instant deadline) noexcept {
    if (deadline < alarm_at_.load()) set_alarm(deadline);
  }

 private:
  struct Watched {
    Handler handler;
    Needs needs;
  };

  void run();
  void dispatch(int fd);
  void call(int fd, const Watched& watched);
  void run_put_off();
  void look_for_crowding(Instant turn_began);
  void on_alarm();
  void set_alarm(Instant deadline) noexcept;
  void set_muted(int fd, bool muted) noexcept;
  std::shared_ptr<const Watched> find(int fd);

  ControlMutex& control_;
  std::mutex& awake_;
  Fd poller_;
  Fd alarm_;
  Handlers handlers_;
  const void* tls_vector_ = nullptr;  // Only for leak checkers to find.
  std::optional<pthread_t> thread_;
  std::atomic<const void*> thread_pointer_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> ends_with_last_thread_ = false;
  std::atomic<Instant> alarm_at_ = kNever;
  Spinlock lock_;
  std::unordered_map<int, std::shared_ptr<const Watched>> watched_ UROCE_GUARDED_BY(lock_);

  // The rest is the thread's own.
  std::deque<int> put_off_;  // These are muted meanwhile.
  std::deque<int> failed_;
  bool control_wanted_ = false;
  bool spinning_ = false;
  Instant awake_until_{};
  Instant crowded_until_{};
  long preemptions_ = 0;
};

}  // namespace uroce::progress
