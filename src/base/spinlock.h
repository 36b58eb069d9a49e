// Locks that know their holder, so that the rules about them can be checked.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>

#include "base/system.h"
#include "base/threads.h"

// For clang's -Wthread-safety.
#ifdef __clang__
#define UROCE_LOCK_RULE(rule) __attribute__((rule))
#else
#define UROCE_LOCK_RULE(rule)
#endif
#define UROCE_GUARDED_BY(lock) UROCE_LOCK_RULE(guarded_by(lock))
#define UROCE_REQUIRES(lock) UROCE_LOCK_RULE(requires_capability(lock))

namespace uroce {

#if defined(UROCE_SANITIZE_address) || defined(UROCE_SANITIZE_thread)
inline constexpr bool kChecksLocks = true;
#else
inline constexpr bool kChecksLocks = false;
#endif

// Guards the data path among the threads of one process. Never placed in shared memory.
class UROCE_LOCK_RULE(capability("mutex")) Spinlock {
 public:
  bool try_lock() noexcept UROCE_LOCK_RULE(try_acquire_capability(true)) { return take(); }
  void lock() noexcept UROCE_LOCK_RULE(acquire_capability()) UROCE_LOCK_RULE(no_thread_safety_analysis) {
    if (!take()) [[unlikely]]
      wait();
  }
  void unlock() noexcept UROCE_LOCK_RULE(release_capability()) UROCE_LOCK_RULE(no_thread_safety_analysis) {
    holder_.store(nullptr, std::memory_order_release);
  }

  // Also true in a signal handler that interrupted the holder, where waiting would never end.
  bool is_mine() const noexcept { return holder_.load(std::memory_order_relaxed) == this_thread(); }
  void assert_held() const noexcept UROCE_LOCK_RULE(assert_capability()) {
    if (kChecksLocks && !is_mine()) std::abort();
  }

  // Returns once whoever holds it now has let go.
  void pass() const noexcept {
    fence_if_weakly_ordered();
    const void* const holder = holder_.load();
    for (Backoff backoff; holder != nullptr && holder_.load() == holder;) backoff.pause();
  }

 private:
  bool take() noexcept {
    const void* nobody = nullptr;
    const bool taken = holder_.compare_exchange_strong(nobody, this_thread());
    fence_if_weakly_ordered();  // Either pass() sees us, or we see what its caller has changed.
    return taken;
  }
  [[gnu::cold, gnu::noinline]] void wait() noexcept {
    for (Backoff backoff; holder_.load(std::memory_order_relaxed) != nullptr || !take();) backoff.pause();
  }

  std::atomic<const void*> holder_ = nullptr;
};

// std::lock_guard, which the analysis can follow.
class UROCE_LOCK_RULE(scoped_lockable) ScopedLock : Immovable {
 public:
  explicit ScopedLock(Spinlock& lock) UROCE_LOCK_RULE(acquire_capability(lock)) : lock_(lock) { lock.lock(); }
  ~ScopedLock() UROCE_LOCK_RULE(release_capability()) { lock_.unlock(); }

 private:
  Spinlock& lock_;
};

// Guards the control path, whose waits may be long.
class ControlMutex {
 public:
  void lock() {
    mutex_.lock();
    holder_ = this_thread();
  }
  bool try_lock_for(std::chrono::microseconds patience) {
    // ThreadSanitizer knows the wait by this clock only.
    if (!mutex_.try_lock_until(std::chrono::system_clock::now() + patience)) return false;
    holder_ = this_thread();
    return true;
  }
  void unlock() {
    holder_ = nullptr;
    mutex_.unlock();
  }
  bool is_mine() const noexcept { return holder_ == this_thread(); }
  void assert_held() const noexcept {
    if (kChecksLocks && !is_mine()) std::abort();
  }

 private:
  std::timed_mutex mutex_;
  std::atomic<const void*> holder_ = nullptr;
};

// Lets others use the control path while this thread waits.
class ControlReleased : Immovable {
 public:
  explicit ControlReleased(ControlMutex& control) : control_(control) { control.unlock(); }
  ~ControlReleased() { control_.lock(); }

 private:
  ControlMutex& control_;
};

}  // namespace uroce
