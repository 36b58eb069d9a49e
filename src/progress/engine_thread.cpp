#include "progress/engine_thread.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/timerfd.h>

#include <algorithm>

// ThreadSanitizer's, in a program that is built with it.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreReadsBegin(const char* file, int line);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesBegin(const char* file, int line);
}

namespace uroce::progress {

namespace {

using namespace std::chrono_literals;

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

// glibc allocates one for each thread, and keeps only a pointer to its second entry. If nothing pointed to its start,
// valgrind would call it possibly lost in a program that exits with a device open.
const void* start_of_tls_vector() {
#ifdef __x86_64__
  constexpr size_t kPlaceInControlBlock = 1;
#else
  constexpr size_t kPlaceInControlBlock = 0;
#endif
  return static_cast<void* const* const*>(__builtin_thread_pointer())[kPlaceInControlBlock] - 2;
}

// Not on the heap, whose pages may be moved while the thread waits for it.
constinit std::array<std::mutex, kWireShards> awake;

}  // namespace

AllAsleep::AllAsleep() UROCE_LOCK_RULE(no_thread_safety_analysis) {
  for (std::mutex& mutex : awake) mutex.lock();
}

AllAsleep::~AllAsleep() UROCE_LOCK_RULE(no_thread_safety_analysis) {
  for (std::mutex& mutex : awake) mutex.unlock();
}

void AllAsleep::reset_in_child() { std::construct_at(&awake); }

void set_timer(const Fd& timer, Instant deadline) noexcept {
  const auto since_boot = std::max(deadline.time_since_epoch(), Duration{1});  // Zero would disarm it.
  const auto seconds = std::chrono::floor<std::chrono::seconds>(since_boot);
  const itimerspec when{{}, {seconds.count(), std::chrono::nanoseconds{since_boot - seconds}.count()}};
  timerfd_settime(timer.get(), TFD_TIMER_ABSTIME, &when, nullptr);
}

EngineThread::EngineThread(ControlMutex& control, size_t wire_shard)
    : control_(control),
      awake_(awake.at(wire_shard)),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
      alarm_(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create")) {
  watch(
      alarm_, [this] { on_alarm(); }, Needs::kNothing);
}

void EngineThread::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  const auto body = [](void* self) -> void* {
    auto& thread = *static_cast<EngineThread*>(self);
    pthread_setname_np(pthread_self(), "uroce");
    ask_for_short_turns();
    hide_from_thread_sanitizer();
    thread.tls_vector_ = start_of_tls_vector();
    thread.handlers_.on_start();
    count_own_thread(1);
    thread.thread_pointer_ = this_thread();
    thread.run();
    count_own_thread(-1);
    return nullptr;
  };
  // Under mlockall, all of a stack is resident.
  constexpr size_t kStackBytes = 1 << 20;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread{};
  const SignalsBlocked inherited_by_the_thread;
  int error = pthread_create(&thread, &attributes, body, this);
  // The program's thread-local data goes there too, and may not fit.
  if (error == EINVAL) error = pthread_create(&thread, nullptr, body, this);
  pthread_attr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "starting a thread");
  thread_ = thread;
  // Waiting until it is under way lets the caller's next step move pages, which its start-up might write to.
  for (Backoff backoff; thread_pointer_ == nullptr;) backoff.pause();
}

void EngineThread::stop() {
  if (!thread_) return;
  stopping_ = true;
  set_alarm(Instant{});
  pthread_join(*std::exchange(thread_, std::nullopt), nullptr);
  thread_pointer_ = nullptr;
}

void EngineThread::end_with_last_thread() noexcept {
  ends_with_last_thread_ = true;
  wake_by(Clock::now());
}

void EngineThread::watch(const Fd& fd, Handler on_readable, Needs needs) {
  auto watched = std::make_shared<const Watched>(Watched{std::move(on_readable), needs});
  const ScopedLock lock{lock_};
  watched_[fd.get()] = std::move(watched);
  epoll_event event{EPOLLIN, {.fd = fd.get()}};
  if (epoll_ctl(poller_.get(), EPOLL_CTL_ADD, fd.get(), &event) == 0) return;
  const int error = errno;
  watched_.erase(fd.get());
  throw std::system_error(error, std::generic_category(), "epoll_ctl");
}

void EngineThread::forget(const Fd& fd) {
  std::erase(put_off_, fd.get());
  std::erase(failed_, fd.get());
  const ScopedLock lock{lock_};
  epoll_ctl(poller_.get(), EPOLL_CTL_DEL, fd.get(), nullptr);
  watched_.erase(fd.get());
}

void EngineThread::mute(const Fd& fd, bool muted) noexcept { set_muted(fd.get(), muted); }

// A hang-up is reported whatever was asked for, but only once.
void EngineThread::set_muted(int fd, bool muted) noexcept {
  epoll_event event{muted ? EPOLLONESHOT : EPOLLIN, {.fd = fd}};
  epoll_ctl(poller_.get(), EPOLL_CTL_MOD, fd, &event);
}

void EngineThread::set_alarm(Instant deadline) noexcept {
  if (lock_.is_mine()) [[unlikely]] {  // In a signal handler. The holder is about to set it, or to let go.
    set_timer(alarm_, Instant{});
    return;
  }
  const ScopedLock lock{lock_};
  if (deadline >= alarm_at_.load()) return;
  alarm_at_ = deadline;
  set_timer(alarm_, deadline);
}

void EngineThread::on_alarm() {
  {
    const ScopedLock lock{lock_};
    uint64_t expirations = 0;
    if (read(alarm_.get(), &expirations, sizeof expirations) < 0) return;  // Set anew since it woke us.
    alarm_at_ = kNever;
  }
  for (const int fd : std::exchange(failed_, {})) set_muted(fd, false);
  if (ends_with_last_thread_) {
    if (count_program_threads() == 0) stopping_ = true;
    wake_by(Clock::now() + 50ms);
  }
  control_wanted_ = static_cast<bool>(handlers_.on_control_alarm);
  handlers_.on_alarm();
}

std::shared_ptr<const EngineThread::Watched> EngineThread::find(int fd) {
  const ScopedLock lock{lock_};
  const auto found = watched_.find(fd);
  return found == watched_.end() ? nullptr : found->second;
}

void EngineThread::call(int fd, const Watched& watched) {
  try {
    watched.handler();
  } catch (const std::exception&) {
    // Out of memory or descriptors. The event is still pending, so try again once there may be some.
    if (fd != alarm_.get()) {
      set_muted(fd, true);
      failed_.push_back(fd);
    }
    wake_by(Clock::now() + 10ms);
  }
}

void EngineThread::dispatch(int fd) {
  const auto watched = find(fd);
  if (watched == nullptr) return;
  if (watched->needs == Needs::kNothing) return call(fd, *watched);
  if (put_off_.empty() && control_.try_lock_for(0us)) {
    const std::lock_guard lock{control_, std::adopt_lock};
    return call(fd, *watched);
  }
  set_muted(fd, true);
  if (std::ranges::find(put_off_, fd) == put_off_.end()) put_off_.push_back(fd);
}

void EngineThread::run_put_off() {
  if ((put_off_.empty() && !control_wanted_) || !control_.try_lock_for(spinning_ ? 0us : 200us)) return;
  const std::lock_guard lock{control_, std::adopt_lock};
  if (std::exchange(control_wanted_, false)) call(alarm_.get(), {handlers_.on_control_alarm, Needs::kControl});
  while (!put_off_.empty()) {
    const int fd = put_off_.front();
    put_off_.pop_front();
    set_muted(fd, false);
    if (const auto watched = find(fd)) call(fd, *watched);
  }
}

// Staying awake pays only on a core that nobody else wants. The kernel's threads and other engine threads preempt this
// one for microseconds, so only a long absence shows that a program does.
void EngineThread::look_for_crowding(Instant turn_began) {
  const Instant now = Clock::now();
  if (now - turn_began < 1ms) return;
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  if (std::exchange(preemptions_, usage.ru_nivcsw) == usage.ru_nivcsw) return;  // It was only busy.
  awake_until_ = {};
  crowded_until_ = now + 20ms;
}

void EngineThread::run() {
  const int poller = poller_.get();
  while (!stopping_) {
    // One event at a time: a handler may close a descriptor that a longer list still names.
    epoll_event event{};
    const Instant now = Clock::now();
    const bool stays_awake = spinning_ || now < awake_until_;
    const int ready = epoll_wait(poller, &event, 1, stays_awake || control_wanted_ || !put_off_.empty() ? 0 : -1);
    if (ready < 0 && errno != EINTR) return;  // The program closed our descriptors. Peers now see this process as dead.
    const std::lock_guard lock{awake_};
    try {
      if (ready > 0) dispatch(event.data.fd);
      run_put_off();
      if (spinning_) spinning_ = handlers_.on_spin();
      if (stays_awake) look_for_crowding(now);
    } catch (const std::bad_alloc&) {
      wake_by(Clock::now() + 10ms);
    }
  }
}

}  // namespace uroce::progress
