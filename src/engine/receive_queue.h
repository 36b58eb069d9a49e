// The owner's side of a receive queue or SRQ.
#pragma once

#include <functional>
#include <set>
#include <vector>

#include "engine/cqe.h"
#include "engine/receive_list.h"

namespace uroce::engine {

// What the owner knows of one RecvWqe.
struct Receive : Cqe {
  enum class Phase : uint8_t { kFree, kPosted, kOrphaned, kCompleted };
  std::atomic<Phase> phase;
  uint8_t sge_count;
  Offset offset;
  RecvWqe* wqe;
  ReceiveQueue* queue;
  shm::ReceiveCqe cqe;
};

// The chain of WQEs runs on past the posted ones into a free one. A WQE is free again when its completion is polled,
// in whatever order that happens.
class ReceiveQueue : Immovable {
 public:
  // The last is as finished too. Such a queue holds empty receives, and posts each again when it has been polled.
  enum class Order : uint8_t { kAsPosted, kAsFinished, kSelfPosting };

  ReceiveQueue(Process& self, shm::Heap& heap, Order order, uint32_t max_wr, uint32_t max_sge);

  uint32_t max_wr() const { return max_wr_; }
  uint32_t max_sge() const { return max_sge_; }
  uint32_t outstanding() const {
    return position_.load(std::memory_order_relaxed) - retired_.load(std::memory_order_acquire);
  }
  uint32_t next_position() const { return position_.load(std::memory_order_relaxed); }
  uint32_t posted_since_reset() const { return next_position() - first_position_; }
  // From now on, a receive's wr_id is its place in a vendor's ring.
  void take_ids_for_indexes() { has_indexes_for_ids_.store(true, std::memory_order_relaxed); }
  uint32_t index_of(const Receive& receive) const {
    return has_indexes_for_ids_.load(std::memory_order_relaxed) ? receive.wr_id : receive.position - first_position_;
  }
  // Whether a message has been given that receive. It may not have been placed yet.
  bool is_claimed(uint32_t position) const { return static_cast<int32_t>(position - (list_.head >> 32)) < 0; }
  Spinlock& lock() UROCE_LOCK_RULE(lock_returned(lock_)) { return lock_; }
  Offset list_offset() const { return list_block_.offset(); }
  shm::ReceiveList& list() const { return list_; }

  // With lock() held.
  Status post(const ibv_recv_wr& wr) noexcept;

  // These need the lock of the CQ that the receive completes on.

  // Null unless that WQE is this queue's, and awaits its completion.
  Receive* find_posted(Offset wqe) noexcept;
  // Gives a receive that has completed to `report`, with those that were waiting for it. Senders to one UD QP can
  // finish out of turn, and a flush can overtake a sender.
  template <class Report>
  void complete(Receive& receive, Report report) noexcept {
    receive.phase.store(Receive::Phase::kCompleted, std::memory_order_relaxed);
    if (order_ != Order::kAsPosted) return report(receive);
    if (receive.position == next_due_) [[likely]] {
      ++next_due_;
      report(receive);
    } else if (static_cast<int32_t>(receive.position - next_due_) < 0) {
      report(receive);  // We had stopped waiting for it.
    } else {
      skipped_.erase(receive.position);
      hold_back(receive);
    }
    if (holds_back()) [[unlikely]]
      report_due(report);
  }
  bool holds_back() const { return first_held_ != nullptr; }
  // The position of the receive that is to be reported next.
  uint32_t next_due() const { return next_due_; }
  // Stops waiting for each next receive whose claimer `is_stuck`.
  void skip_stuck(const std::function<bool(ProcessId)>& is_stuck, const std::function<void(Receive&)>& report);
  void retire(Receive& receive) noexcept;

  // These need a shard lock.
  void flush(const InboxView& inbox, QpId qp) noexcept;
  void flush_orphans(const InboxView& inbox, QpId qp) noexcept;

  // The rest needs the control lock.

  // False if more are posted.
  bool resize(uint32_t max_wr);
  // Drops everything. No responder may be inside, and no CQ may point here.
  void reset();
  // The receives that dead processes claimed and did not complete.
  std::vector<Receive*> claimed_by(const std::function<bool(ProcessId)>& has_died);
  // Takes one of those back, once the CQs have taken in all that was published. A QP's own queue needs its CQ's lock.
  void reap(Receive& receive, const std::function<bool(ProcessId)>& has_died,
            const std::function<bool(QpId)>& can_flush, const std::function<void(Receive&)>& report);
  void drop_orphans(QpId qp);

 private:
  struct FreeRaw {
    void operator()(Receive* receives) const { ::operator delete(receives); }
  };
  using Receives = std::unique_ptr<Receive, FreeRaw>;
  // Its Receives are made as they are first needed.
  struct Block {
    shm::Heap::Block wqes;
    Receives receives;
    uint32_t count;
    std::atomic<uint32_t> made = 0;
    std::unique_ptr<Block> more{};
    std::atomic<Block*> next = nullptr;  // The same, for pollers, which hold no lock of ours.
  };

  std::unique_ptr<Block> make_block(uint32_t count);
  Receive& make_receive() noexcept;
  template <class Callback>
  void for_each_receive(Callback visit);
  void take_back(Receive& receive);
  void post_own() noexcept;
  void hold_back(Receive& receive) noexcept;
  [[gnu::noinline]] void report_due(const std::function<void(Receive&)>& report) noexcept;
  std::vector<Receive*> take_orphans(QpId qp);

  Spinlock lock_;
  Order order_;
  uint32_t max_wr_;
  uint32_t max_sge_;
  uint32_t stride_order_;  // Of lines.
  std::atomic<uint32_t> position_ = 0;
  uint32_t first_position_ = 0;
  std::atomic<bool> has_indexes_for_ids_ = false;
  uint32_t made_ = 0;
  Receive* first_free_ = nullptr;
  Process& self_;
  shm::Heap& heap_;
  shm::Heap::Block list_block_;
  shm::ReceiveList& list_;
  std::unique_ptr<Block> blocks_;
  std::vector<Receive*> orphans_ UROCE_GUARDED_BY(lock_);  // Cut off in mid-message, they wait for their QP to fail.

  // The poller's.
  std::atomic<uint32_t> retired_ = 0;
  uint32_t next_due_ = 0;
  Receive* last_free_ = nullptr;
  Receive* first_held_ = nullptr;  // In the order of their positions.
  Receive* last_held_ = nullptr;
  std::set<uint32_t> skipped_;  // Positions that will never complete.
};

}  // namespace uroce::engine
