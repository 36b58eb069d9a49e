// The locks under which requests are carried out, and the work that each has had to put off. A polling thread retries
// that work; the engine thread stands in.
#pragma once

#include "progress/engine_thread.h"
#include "shm/layout.h"

namespace uroce::engine {

using shm::index_of;
using shm::kShards;
using shm::Shard;

// The first kWireShards are the wire's. One's lock may be taken while another shard's is held, but for a wire shard's.
constexpr Shard wire_shard_of(QueueNumber qpn) { return static_cast<Shard>(qpn.wire_shard()); }
inline constexpr Shard kFirstWireShard{0};

// How soon the engine thread retries for a program that is not polling. Sooner would take a core from one that is.
inline constexpr std::chrono::microseconds kStandInDelay{1000};

class Task : Immovable {
 public:
  // Must end by removing itself from the backlog, or by asking for another retry.
  virtual void run() noexcept = 0;
  // No poll is likely to follow.
  virtual void hurry() noexcept { run(); }
  bool is_in_backlog() const { return list_ != nullptr; }

 protected:
  ~Task() = default;

 private:
  friend class Shards;
  struct List {
    Task* first = nullptr;
    Task* last = nullptr;
    size_t size = 0;
  };
  List* list_ = nullptr;
  Task* before_ = nullptr;
  Task* after_ = nullptr;
};

class Shards : Immovable {
 public:
  explicit Shards(progress::EngineThread& progress) : progress_(progress) {}

  Spinlock& lock_of(Shard shard) { return shards_[index_of(shard)].lock; }
  bool is_engine_thread() const { return progress_.is_current(); }
  // Returns once each thread that holds a shard's lock now has let go of it.
  void pass_all() const;

  // The least used shard but the wire's, for as long as this lives. Needs the control lock.
  class Lease : Immovable {
   public:
    explicit Lease(Shards& shards);
    ~Lease() { --shards_.shards_[index_of(shard_)].leases; }
    Shard shard() const { return shard_; }

   private:
    Shards& shards_;
    Shard shard_;
  };

  // These need the shard's lock. The first is retried at every poll too.
  void retry_soon(Shard shard, Task& task, Instant at_latest) noexcept;
  void retry_at(Shard shard, Task& task, Instant when) noexcept;
  void remove(Shard shard, Task& task) noexcept { move(shard, task, nullptr); }

  // From ibv_poll_cq. Does a bounded amount of work and never waits.
  void drive() noexcept {
    if (eager_shards_.load(std::memory_order_relaxed) != 0) [[unlikely]]
      retry_some();
  }
  // From ibv_req_notify_cq.
  void hurry() noexcept;
  // From the engine thread.
  void retry_all() noexcept;

 private:
  struct alignas(kCacheLine) State {
    Spinlock lock;
    Task::List eager;
    Task::List timed;
    size_t leases = 0;
  };

  void move(Shard shard, Task& task, Task::List* to) noexcept;
  void retry_some() noexcept;
  static void retry(const Task::List& list, size_t most) noexcept;

  progress::EngineThread& progress_;
  std::atomic<uint32_t> eager_shards_ = 0;
  std::atomic<uint32_t> busy_shards_ = 0;  // Those that may have a task of either kind.
  std::array<State, kShards> shards_;
};

}  // namespace uroce::engine
