// The send queues whose first request is held up. A polling thread retries them; the progress thread stands in.
#pragma once

#include <list>

#include "engine/nic.h"

namespace uroce::local {

class Requester;

class Backlog : Immovable {
 public:
  using List = std::list<Requester*>;

  // A requester's place in line. It is allocated once and moves between lists.
  class Ticket : Immovable {
   public:
    explicit Ticket(Requester* requester) : home_{requester}, node_(home_.begin()) {}

   private:
    friend class Backlog;
    List home_;
    List::iterator node_;
    List* list_ = &home_;
  };

  explicit Backlog(engine::Nic& nic) : nic_(nic) {}

  // These need the stripe's lock.
  void retry_soon(engine::Stripe stripe, Ticket& ticket, Instant at_latest) noexcept;
  void retry_at(engine::Stripe stripe, Ticket& ticket, Instant when) noexcept;
  void remove(engine::Stripe stripe, Ticket& ticket) noexcept { move(stripe, ticket, ticket.home_); }

  // From ibv_poll_cq. Does a bounded amount of work and never waits.
  void drive() noexcept {
    if (eager_stripes_.load(std::memory_order_relaxed) != 0) [[unlikely]]
      retry_some();
  }

  // From the progress thread. The second passes through every stripe's lock, even those with nothing held.
  void retry_held() noexcept { retry_stripes(eager_stripes_ | timed_stripes_); }
  void retry_all() noexcept { retry_stripes((1U << engine::kStripes) - 1); }

 private:
  struct alignas(kCacheLine) Lists {
    List eager;
    List timed;
  };

  void move(engine::Stripe stripe, Ticket& ticket, List& to) noexcept;
  void retry_some() noexcept;
  void retry_stripes(uint32_t stripes) noexcept;
  static void retry(List& list, size_t most) noexcept;

  engine::Nic& nic_;
  std::atomic<uint32_t> eager_stripes_ = 0;
  std::atomic<uint32_t> timed_stripes_ = 0;
  std::array<Lists, engine::kStripes> lists_;
};

}  // namespace uroce::local
