#include "progress/engine_thread.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/timerfd.h>

#include <thread>

// ThreadSanitizer's, in a program that is built with it.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreReadsBegin(const char* file, int line);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesBegin(const char* file, int line);
}

namespace uroce::progress {

namespace {

// From Linux 6.12, a thread with a short time slice displaces a spinning one as soon as it wakes. Needs no privilege.
void ask_for_short_turns() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_ns, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 || attributes.policy != SCHED_OTHER) return;
  attributes.slice_ns = 100'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

#ifdef UROCE_SANITIZE_thread
constexpr bool kIsRaceChecked = true;
#else
constexpr bool kIsRaceChecked = false;
#endif

// It cannot see a NIC's accesses either. Suppressing its report on each of ours would be very slow.
void hide_from_thread_sanitizer() {
  if (kIsRaceChecked || AnnotateIgnoreReadsBegin == nullptr || AnnotateIgnoreWritesBegin == nullptr) return;
  AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
}

}  // namespace

void set_timer(const Fd& timer, Instant deadline) noexcept {
  const auto since_boot = std::max(deadline.time_since_epoch(), Duration{1});  // Zero would disarm it.
  const auto seconds = std::chrono::floor<std::chrono::seconds>(since_boot);
  const itimerspec when{{}, {seconds.count(), std::chrono::nanoseconds{since_boot - seconds}.count()}};
  timerfd_settime(timer.get(), TFD_TIMER_ABSTIME, &when, nullptr);
}

EngineThread::EngineThread(std::mutex& control)
    : control_(control),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
      alarm_(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create")) {}

void EngineThread::start(Handler on_start, Handler on_alarm) {
  on_start_ = std::move(on_start);
  watch(alarm_, [this, on_alarm = std::move(on_alarm)] {
    {
      const std::lock_guard lock{lock_};
      uint64_t expirations = 0;
      if (read(alarm_.get(), &expirations, sizeof expirations) < 0) return;  // Set anew since it woke us.
      alarm_at_ = kNever;
    }
    on_alarm();
  });
  // Waiting until it is under way lets the caller's next step move pages, which its start-up might write to.
  std::atomic<bool> started = false;
  const SignalsBlocked inherited_by_the_thread;
  std::thread{[this, &started] {
    pthread_setname_np(pthread_self(), "uroce");
    ask_for_short_turns();
    hide_from_thread_sanitizer();
    on_start_();
    started = true;
    run();
  }}.detach();
  while (!started) sched_yield();
}

void EngineThread::watch(const Fd& fd, Handler on_readable) {
  const std::lock_guard lock{lock_};
  handlers_[fd.get()] = std::move(on_readable);
  epoll_event event{EPOLLIN, {.fd = fd.get()}};
  checked(epoll_ctl(poller_.get(), EPOLL_CTL_ADD, fd.get(), &event), "epoll_ctl");
}

void EngineThread::forget(const Fd& fd) {
  const std::lock_guard lock{lock_};
  epoll_ctl(poller_.get(), EPOLL_CTL_DEL, fd.get(), nullptr);
  handlers_.erase(fd.get());
}

void EngineThread::mute(const Fd& fd, bool muted) noexcept {
  epoll_event event{muted ? 0U : EPOLLIN, {.fd = fd.get()}};
  epoll_ctl(poller_.get(), EPOLL_CTL_MOD, fd.get(), &event);
}

void EngineThread::set_alarm(Instant deadline) noexcept {
  const std::lock_guard lock{lock_};
  if (deadline >= alarm_at_.load()) return;
  alarm_at_ = deadline;
  set_timer(alarm_, deadline);
}

// Staying awake pays only on a core that nobody else wants, and being preempted shows that somebody does.
void EngineThread::sleep_if_crowded() {
  constexpr std::chrono::milliseconds kCrowdedFor{20};
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  if (std::exchange(preemptions_, usage.ru_nivcsw) == usage.ru_nivcsw) return;
  awake_until_ = {};
  crowded_until_ = Clock::now() + kCrowdedFor;
}

void EngineThread::run() {
  const int poller = poller_.get();
  std::mutex& control = control_;
  for (;;) {
    // One event at a time: a handler may close a descriptor that a longer list still names.
    epoll_event event{};
    const int ready = epoll_wait(poller, &event, 1, Clock::now() < awake_until_ ? 0 : -1);
    if (ready < 0 && errno != EINTR) return;  // The program closed our descriptors. Peers now see this process as dead.
    if (ready == 0) sleep_if_crowded();
    if (ready <= 0) continue;
    const std::lock_guard awake{control};
    try {
      std::unique_lock lock{lock_};
      const Handler handler = handlers_.at(event.data.fd);
      lock.unlock();
      handler();
    } catch (const std::exception&) {
      // Out of memory or descriptors. The event is still pending, so try again once there may be some.
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }
}

}  // namespace uroce::progress
