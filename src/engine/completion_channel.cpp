#include "engine/completion_channel.h"

#include "engine/completion_queue.h"

namespace uroce::engine {

CompletionChannel::CompletionChannel(Engine& engine)
    : engine_(engine),
      counter_(engine.options().is_efa ? EventCounter::Kind::kRecords : EventCounter::Kind::kCount),
      events_(engine.heap().allocate(sizeof(shm::ChannelEvents))),
      id_(engine.add_channel(counter_)) {}

CompletionChannel::~CompletionChannel() { engine_.remove_channel(id_); }

CompletionQueue* CompletionChannel::next_with_event() {
  const auto add_all = [&] {
    for (const auto& [id, cq] : cqs_) likely_.insert(likely_.end(), std::min(cq->unread_events(), 1U), id);
  };
  if (likely_.empty() && !events_.as<shm::ChannelEvents>()->take_all([&](uint32_t id) { likely_.push_back(CqId{id}); }))
    add_all();
  for (bool looked_at_all = false;; looked_at_all = true) {
    while (!likely_.empty()) {
      const auto found = cqs_.find(likely_.front());
      likely_.pop_front();
      if (found != cqs_.end() && found->second->unread_events() != 0) return found->second;
    }
    if (looked_at_all) return nullptr;
    add_all();
  }
}

bool CompletionChannel::take_event(const std::function<void(CompletionQueue&)>& deliver) noexcept {
  const std::lock_guard lock{mutex_};
  CompletionQueue* cq = next_with_event();
  if (cq != nullptr) {
    cq->take_event(!likely_.empty());
  } else if (!stood_in_for_.empty()) {
    cq = cqs_.at(stood_in_for_.front());
    stood_in_for_.pop_front();
  }
  if (cq != nullptr) deliver(*cq);
  return cq != nullptr;
}

void CompletionChannel::add(CompletionQueue& cq) {
  const std::lock_guard lock{mutex_};
  cqs_[cq.address().id] = &cq;
}

void CompletionChannel::remove(CompletionQueue& cq) {
  const std::lock_guard lock{mutex_};
  if (cqs_.erase(cq.address().id) == 0) return;
  std::erase(stood_in_for_, cq.address().id);
  const uint32_t unsignalled_events = unsignalled(cq.shared().arming);
  for (uint32_t left = cq.unread_events(); left > unsignalled_events && counter_.take_back();) --left;
}

void CompletionChannel::stand_in(CompletionQueue& cq, uint32_t events) {
  const std::lock_guard lock{mutex_};
  likely_.push_back(cq.address().id);
  stood_in_for_.insert(stood_in_for_.end(), events, cq.address().id);
  for (; events > 0; --events) counter_.add();
}

}  // namespace uroce::engine
