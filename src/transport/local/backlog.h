// The send queues whose first request is held up. A polling thread retries them; the engine thread stands in.
#pragma once

#include <list>

#include "engine/engine.h"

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

  explicit Backlog(engine::Engine& engine) : engine_(engine) {}

  // These need the shard's lock.
  void retry_soon(engine::Shard shard, Ticket& ticket, Instant at_latest) noexcept;
  void retry_at(engine::Shard shard, Ticket& ticket, Instant when) noexcept;
  void remove(engine::Shard shard, Ticket& ticket) noexcept { move(shard, ticket, ticket.home_); }

  // From ibv_poll_cq. Does a bounded amount of work and never waits.
  void drive() noexcept {
    if (eager_shards_.load(std::memory_order_relaxed) != 0) [[unlikely]]
      retry_some();
  }

  // From the engine thread. The second passes through every shard's lock, even those with nothing held.
  void retry_held() noexcept { retry_shards(eager_shards_ | timed_shards_); }
  void retry_all() noexcept { retry_shards((1U << engine::kShards) - 1); }

 private:
  struct alignas(kCacheLine) Lists {
    List eager;
    List timed;
  };

  void move(engine::Shard shard, Ticket& ticket, List& to) noexcept;
  void retry_some() noexcept;
  void retry_shards(uint32_t shards) noexcept;
  static void retry(List& list, size_t most) noexcept;

  engine::Engine& engine_;
  std::atomic<uint32_t> eager_shards_ = 0;
  std::atomic<uint32_t> timed_shards_ = 0;
  std::array<Lists, engine::kShards> lists_;
};

}  // namespace uroce::local
