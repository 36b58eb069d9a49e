#include "transport/local/backlog.h"

#include "transport/local/requester.h"

namespace uroce::local {

void Backlog::retry_soon(engine::Stripe stripe, Ticket& ticket, Instant at_latest) noexcept {
  move(stripe, ticket, lists_[static_cast<size_t>(stripe)].eager);
  nic_.progress().wake_by(at_latest);
}

void Backlog::retry_at(engine::Stripe stripe, Ticket& ticket, Instant when) noexcept {
  move(stripe, ticket, lists_[static_cast<size_t>(stripe)].timed);
  nic_.progress().wake_by(when);
}

// Always to the back, which makes retries take turns.
void Backlog::move(engine::Stripe stripe, Ticket& ticket, List& to) noexcept {
  const auto& [eager, timed] = lists_[static_cast<size_t>(stripe)];
  const std::pair were_empty{eager.empty(), timed.empty()};
  to.splice(to.end(), *ticket.list_, ticket.node_);
  ticket.list_ = &to;
  if (eager.empty() != were_empty.first) eager_stripes_ ^= 1U << static_cast<size_t>(stripe);
  if (timed.empty() != were_empty.second) timed_stripes_ ^= 1U << static_cast<size_t>(stripe);
}

void Backlog::retry(List& list, size_t most) noexcept {
  for (size_t left = std::min(list.size(), most); left > 0 && !list.empty(); --left) list.front()->run();
}

[[gnu::noinline]] void Backlog::retry_some() noexcept {
  constexpr size_t kPerPoll = 4;
  for (uint32_t stripes = eager_stripes_; stripes != 0; stripes &= stripes - 1) {
    const int index = std::countr_zero(stripes);
    if (const std::unique_lock lock{nic_.lock_of(static_cast<engine::Stripe>(index)), std::try_to_lock})
      retry(lists_[index].eager, kPerPoll);
  }
}

void Backlog::retry_stripes(uint32_t stripes) noexcept {
  for (; stripes != 0; stripes &= stripes - 1) {
    const int index = std::countr_zero(stripes);
    const std::lock_guard lock{nic_.lock_of(static_cast<engine::Stripe>(index))};
    retry(lists_[index].eager, SIZE_MAX);
    retry(lists_[index].timed, SIZE_MAX);
  }
}

}  // namespace uroce::local
