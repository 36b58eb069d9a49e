// The owner's side of a receive queue or SRQ.
#pragma once

#include <set>
#include <unordered_set>
#include <vector>

#include "base/spinlock.h"
#include "base/status.h"
#include "engine/heap.h"
#include "engine/receive_list.h"

namespace uroce::engine {

// The chain runs on past the posted entries into the free ones. An entry rejoins it when its completion is polled,
// in whatever order that happens.
class ReceiveQueue : Immovable {
 public:
  enum class Order : uint8_t { kAsPosted, kAsFinished };

  ReceiveQueue(Process& self, Heap& heap, ReceiveList& list, Order order, uint32_t max_wr, uint32_t max_sge);

  uint32_t max_wr() const { return max_wr_; }
  uint32_t max_sge() const { return max_sge_; }
  uint32_t outstanding() const { return position_ - retired_.load(std::memory_order_acquire); }
  Spinlock& lock() { return lock_; }

  // With lock() held.
  Status post(const ibv_recv_wr& wr) noexcept;

  // Whether a completion of this entry may be reported now. Senders to one UD QP can finish out of turn.
  bool is_due(const RecvWqe& entry) noexcept {
    const uint32_t position = entry.claim.load(std::memory_order_relaxed).position;
    return order_ == Order::kAsFinished || position == next_due_ || skip_to(position);
  }
  void retire(RecvWqe& entry) noexcept;

  // These need a shard lock.
  void flush(const QpContext& qp) noexcept;
  void flush_orphans(const QpContext& qp) noexcept;

  // The rest needs the control lock.

  // False if more are posted.
  bool resize(uint32_t max_wr);
  // Drops everything. No sender may be inside, and no CQ may point here.
  void reset();
  // Takes back what a dead process claimed and did not complete. A QP's own queue also needs its CQ's lock.
  void reap(PeerId dead, const std::unordered_set<const RecvWqe*>& completed);
  void drop_orphans(uint16_t qp);

 private:
  struct Block {
    Heap::Block memory;
    uint32_t entries;
  };

  void add_entries(uint32_t count);
  void append_free(RecvWqe& entry);
  void take_back(RecvWqe& entry);
  void post_again(RecvWqe& entry);
  bool skip_to(uint32_t position) noexcept;
  std::vector<RecvWqe*> take_orphans(uint16_t qp);
  RecvWqe* next_of(const RecvWqe& entry) const {
    return self_.shared().at<RecvWqe>(entry.next.load(std::memory_order_relaxed));
  }
  template <class Callback>
  void for_each_entry(Callback visit);

  Spinlock lock_;
  Order order_;
  uint32_t max_wr_;
  uint32_t max_sge_;
  uint32_t stride_;
  std::atomic<uint32_t> retired_ = 0;
  uint32_t position_ = 0;
  uint32_t next_due_ = 0;
  RecvWqe* first_free_ = nullptr;
  RecvWqe* last_free_ = nullptr;
  Process& self_;
  Heap& heap_;
  ReceiveList& list_;
  std::vector<Block> blocks_;
  std::vector<RecvWqe*> orphans_;  // Cut off in mid-message, they wait for their QP to fail.
  std::set<uint32_t> skipped_;     // Positions that will never complete.
};

}  // namespace uroce::engine
