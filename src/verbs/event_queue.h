// Events behind a real descriptor, which the program may poll or make non-blocking.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>

#include "base/event_counter.h"

namespace uroce::verbs {

// The events of one kind that an object has given out, against the count that the acknowledging verb raises.
class EventDebt : Immovable {
 public:
  explicit EventDebt(uint32_t& acknowledged) : acknowledged_(acknowledged) {}
  void add() { ++delivered_; }
  int32_t owed() const { return static_cast<int32_t>(delivered_ - std::atomic_ref{acknowledged_}.load()); }

 private:
  uint32_t& acknowledged_;
  std::atomic<uint32_t> delivered_ = 0;
};

template <class Event>
class EventQueue : Immovable {
 public:
  int descriptor() const { return counter_.descriptor(); }

  void push(const Event& event, EventDebt& debt) {
    const std::lock_guard lock{mutex_};
    pending_.push_back({event, &debt});
    counter_.add();
  }

  // After a successful read of the descriptor. Empty if the event was withdrawn in between.
  std::optional<Event> pop() noexcept {
    const std::lock_guard lock{mutex_};
    if (pending_.empty()) return std::nullopt;
    const Pending first = pending_.front();
    pending_.pop_front();
    first.debt->add();
    return first.event;
  }

  // Nobody may be handed an object that is being destroyed.
  void withdraw(const EventDebt& debt) {
    const std::lock_guard lock{mutex_};
    for (size_t left = std::erase_if(pending_, [&](const Pending& pending) { return pending.debt == &debt; }); left > 0;
         --left)
      counter_.take_back();
  }

 private:
  struct Pending {
    Event event;
    EventDebt* debt;
  };

  EventCounter counter_;
  std::mutex mutex_;
  std::deque<Pending> pending_;
};

}  // namespace uroce::verbs
