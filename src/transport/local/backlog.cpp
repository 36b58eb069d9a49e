#include "transport/local/backlog.h"

#include "transport/local/requester.h"

namespace uroce::local {

void Backlog::retry_soon(engine::Shard shard, Ticket& ticket, Instant at_latest) noexcept {
  move(shard, ticket, lists_[static_cast<size_t>(shard)].eager);
  engine_.progress().wake_by(at_latest);
}

void Backlog::retry_at(engine::Shard shard, Ticket& ticket, Instant when) noexcept {
  move(shard, ticket, lists_[static_cast<size_t>(shard)].timed);
  engine_.progress().wake_by(when);
}

// Always to the back, which makes retries take turns.
void Backlog::move(engine::Shard shard, Ticket& ticket, List& to) noexcept {
  const auto& [eager, timed] = lists_[static_cast<size_t>(shard)];
  const std::pair were_empty{eager.empty(), timed.empty()};
  to.splice(to.end(), *ticket.list_, ticket.node_);
  ticket.list_ = &to;
  if (eager.empty() != were_empty.first) eager_shards_ ^= 1U << static_cast<size_t>(shard);
  if (timed.empty() != were_empty.second) timed_shards_ ^= 1U << static_cast<size_t>(shard);
}

void Backlog::retry(List& list, size_t most) noexcept {
  for (size_t left = std::min(list.size(), most); left > 0 && !list.empty(); --left) list.front()->run();
}

[[gnu::noinline]] void Backlog::retry_some() noexcept {
  constexpr size_t kPerPoll = 4;
  for (uint32_t shards = eager_shards_; shards != 0; shards &= shards - 1) {
    const int index = std::countr_zero(shards);
    if (const std::unique_lock lock{engine_.lock_of(static_cast<engine::Shard>(index)), std::try_to_lock})
      retry(lists_[index].eager, kPerPoll);
  }
}

void Backlog::retry_shards(uint32_t shards) noexcept {
  for (; shards != 0; shards &= shards - 1) {
    const int index = std::countr_zero(shards);
    const std::lock_guard lock{engine_.lock_of(static_cast<engine::Shard>(index))};
    retry(lists_[index].eager, SIZE_MAX);
    retry(lists_[index].timed, SIZE_MAX);
  }
}

}  // namespace uroce::local
