#include "verbs/wakeup_watch.h"

#include "diag/explain.h"
#include "inspect/hooks/sleepers.h"

namespace uroce::verbs {
namespace {

constexpr std::chrono::milliseconds kFirstPatience{250};

}  // namespace

// An event loop comes here all the time, and wakes the engine thread only a few times a second.
void WakeupWatch::watch(bool solicited_only, const void* armed_from) noexcept {
  const uint64_t mark = queue_.mark_newest(solicited_only);
  armed_from_.store(diag::CallSite::keep(armed_from), std::memory_order_relaxed);
  if (mark != 0 && held_.exchange(mark) == 0)
    engine_.handle_events_by(Clock::now() + kFirstPatience, queue_.address().id);
}

void WakeupWatch::look(int descriptor) {
  const Instant now = Clock::now();
  uint64_t mark = held_;
  if (mark == 0 || now < look_at_) return mark == 0 ? void() : engine_.remind(queue_.address().id, look_at_);
  const bool has_lasted = std::exchange(last_seen_, mark) == mark;
  const bool is_waiting = queue_.is_armed() && queue_.holds(mark);
  const bool is_lost =
      is_waiting && has_lasted && queue_.unread_events() == 0 && inspect::is_any_thread_asleep_on(descriptor);
  if (is_lost) {
    explain(diag::Origin{"armed at", armed_from_},
            reject(rule::kLostWakeup, "the CQ held a completion when it was armed, and that raises no event"),
            "the program sleeps on a CQ with a completion waiting");
  }
  if ((is_lost || !is_waiting) && held_.compare_exchange_strong(mark, 0)) {
    last_seen_ = 0;  // A later arming may find the same completion, and the wait begins anew then.
    return;
  }
  patience_ = has_lasted ? 2 * patience_ : Duration{kFirstPatience};
  look_at_ = now + patience_;
  engine_.remind(queue_.address().id, look_at_);
}

}  // namespace uroce::verbs
