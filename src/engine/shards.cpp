#include "engine/shards.h"

#include <algorithm>
#include <span>

namespace uroce::engine {

void Shards::pass_all() const {
  for (const State& shard : shards_) shard.lock.pass();
}

Shards::Lease::Lease(Shards& shards) : shards_(shards) {
  State& chosen = *std::ranges::min_element(std::span{shards.shards_}.subspan(kWireShards), {}, &State::leases);
  ++chosen.leases;
  shard_ = static_cast<Shard>(&chosen - shards.shards_.data());
}

void Shards::retry_soon(Shard shard, Task& task, Instant at_latest) noexcept {
  move(shard, task, &shards_[index_of(shard)].eager);
  progress_.wake_by(at_latest);
}

void Shards::retry_at(Shard shard, Task& task, Instant when) noexcept {
  move(shard, task, &shards_[index_of(shard)].timed);
  progress_.wake_by(when);
}

// Always to the back, which makes retries take turns.
void Shards::move(Shard shard, Task& task, Task::List* to) noexcept {
  State& state = shards_[index_of(shard)];
  state.lock.assert_held();
  const uint32_t bit = 1U << index_of(shard);
  const bool none_was_eager = state.eager.size == 0;
  if (Task::List* from = std::exchange(task.list_, to)) {
    (task.before_ != nullptr ? task.before_->after_ : from->first) = task.after_;
    (task.after_ != nullptr ? task.after_->before_ : from->last) = task.before_;
    --from->size;
  }
  if (to != nullptr) {
    task.before_ = std::exchange(to->last, &task);
    task.after_ = nullptr;
    (task.before_ != nullptr ? task.before_->after_ : to->first) = &task;
    ++to->size;
  }
  if ((state.eager.size == 0) != none_was_eager) eager_shards_ ^= bit;
  if (to != nullptr && (busy_shards_ & bit) == 0) busy_shards_ |= bit;
}

void Shards::retry(const Task::List& list, size_t most) noexcept {
  for (size_t left = std::min(list.size, most); left > 0 && list.size != 0; --left) list.first->run();
}

[[gnu::noinline]] void Shards::retry_some() noexcept {
  constexpr size_t kPerPoll = 4;
  for (uint32_t shards = eager_shards_; shards != 0; shards &= shards - 1) {
    State& state = shards_[std::countr_zero(shards)];
    if (const std::unique_lock lock{state.lock, std::try_to_lock}) retry(state.eager, kPerPoll);
  }
}

void Shards::hurry() noexcept {
  for (uint32_t shards = eager_shards_; shards != 0; shards &= shards - 1) {
    State& state = shards_[std::countr_zero(shards)];
    const std::unique_lock lock{state.lock, std::try_to_lock};
    for (size_t left = lock ? state.eager.size : 0; left > 0 && state.eager.size != 0; --left)
      state.eager.first->hurry();
  }
}

// A shard that is busy is left for later, since its holder may be in a long copy.
void Shards::retry_all() noexcept {
  for (uint32_t shards = busy_shards_; shards != 0; shards &= shards - 1) {
    State& state = shards_[std::countr_zero(shards)];
    std::unique_lock lock{state.lock, std::try_to_lock};
    for (Backoff backoff; !lock && !backoff.has_spun() && !lock.try_lock();) backoff.pause();
    if (!lock) {
      progress_.wake_by(Clock::now() + kStandInDelay);
      continue;
    }
    retry(state.eager, SIZE_MAX);
    retry(state.timed, SIZE_MAX);
    if (state.eager.size + state.timed.size == 0) busy_shards_ &= ~(1U << std::countr_zero(shards));
  }
}

}  // namespace uroce::engine
