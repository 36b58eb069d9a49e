// A completion channel: a descriptor from which one read succeeds for each event, and the CQs that they belong to.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "engine/process.h"

namespace uroce::engine {

class CompletionQueue;
class Engine;

class CompletionChannel : Immovable {
 public:
  // These two need the control lock.
  explicit CompletionChannel(Engine& engine);
  ~CompletionChannel();

  ChannelId id() const { return id_; }
  Offset events_offset() const { return events_.offset(); }
  const EventCounter& counter() const { return counter_; }

  // After a successful read of the descriptor. Calls `deliver` before the CQ can be removed. False if the event was
  // withdrawn in between.
  bool take_event(const std::function<void(CompletionQueue&)>& deliver) noexcept;

  void add(CompletionQueue& cq);
  // Withdraws its events: nobody may be handed a CQ that is being destroyed.
  void remove(CompletionQueue& cq);
  // Signals events for a producer that has not. If it turns out to have, the CQ gets an event too many.
  void stand_in(CompletionQueue& cq, uint32_t events);

 private:
  CompletionQueue* next_with_event();

  Engine& engine_;
  EventCounter counter_;
  shm::Heap::Block events_;
  ChannelId id_;
  std::mutex mutex_;
  std::unordered_map<CqId, CompletionQueue*> cqs_;
  std::deque<CqId> likely_;  // In the order of their events. Only each CQ's count is to be believed.
  std::deque<CqId> stood_in_for_;
};

}  // namespace uroce::engine
