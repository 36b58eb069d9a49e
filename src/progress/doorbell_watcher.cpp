#include "progress/doorbell_watcher.h"

#include <sys/timerfd.h>

#include <algorithm>

namespace uroce::progress {
namespace {

using namespace std::chrono_literals;

// A shorter one would leave a spinning program too little of its core.
constexpr Duration kShortestNap = 20us;
// Waking from a long sleep costs a virtual machine some 50 us, so this takes about half a percent of a core.
constexpr Duration kLongestNap = 10ms;
// A nap adds at most this share to the time that the program has been quiet.
constexpr int kIdleTimePerNap = 32;

}  // namespace

DoorbellWatcher::Watch::Watch(DoorbellWatcher& watcher, Doorbell& doorbell, Kind kind)
    : watcher_(watcher), doorbell_(doorbell) {
  if (!watcher.timer_) {
    Fd timer{checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create")};
    watcher.thread_.watch(timer, [&watcher] { watcher.on_timer(); });
    watcher.timer_ = std::move(timer);
  }
  watcher.doorbells_.insert(kind == Kind::kOfCq ? watcher.doorbells_.end() : watcher.doorbells_.begin(), &doorbell);
  watcher.last_work_at_ = Clock::now();
  watcher.set_nap(kShortestNap);
}

DoorbellWatcher::Watch::~Watch() {
  std::erase(watcher_.doorbells_, &doorbell_);
  if (watcher_.doorbells_.empty()) watcher_.set_nap({});
}

// Setting it also takes back its expiry.
void DoorbellWatcher::set_nap(Duration nap) {
  nap_ = nap;
  const itimerspec when{{}, {0, std::chrono::nanoseconds{nap}.count()}};
  timerfd_settime(timer_.get(), 0, &when, nullptr);
}

void DoorbellWatcher::look_now() {
  bool has_worked = false;
  for (Doorbell* doorbell : doorbells_) has_worked |= doorbell->look();
  if (!has_worked) return;
  last_work_at_ = Clock::now();
  if (nap_ != kShortestNap) set_nap(kShortestNap);
}

void DoorbellWatcher::on_timer() {
  look_now();
  set_nap(doorbells_.empty() ? Duration{}
                             : std::clamp((Clock::now() - last_work_at_) / kIdleTimePerNap, kShortestNap, kLongestNap));
}

}  // namespace uroce::progress
