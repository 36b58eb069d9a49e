// The consumer's side of a CQ.
#pragma once

#include <unordered_set>

#include "engine/engine.h"
#include "engine/receive_queue.h"
#include "engine/send_queue.h"

namespace uroce::engine {

class CompletionQueue : Immovable {
 public:
  CompletionQueue(Engine& engine, uint32_t capacity, bool timestamps);
  ~CompletionQueue() { context_.handler = nullptr; }

  uint16_t index() const { return index_.get(); }
  CqContext& context() const { return context_; }
  Spinlock& lock() { return lock_; }

  // A hint that needs no lock.
  bool looks_empty() const {
    return next_cell_.load(std::memory_order_relaxed)->load(std::memory_order_relaxed) >> 32 !=
           next_lap_.load(std::memory_order_relaxed);
  }

  // `timestamp`, if given, is that of the last completion.
  int take(std::span<ibv_wc> completions, uint64_t* timestamp) noexcept;

  void arm(bool solicited_only) noexcept;

  // The rest needs the control lock.

  // False if it holds more.
  bool resize(uint32_t capacity);
  // Drops the completions of a QP or an SRQ, as destroying or resetting it must.
  void purge(Subject kind, QueueNumber queue);
  // Puts the pocketed messages of completions that have not been polled in place.
  void empty_pockets();
  void collect_receives(std::unordered_set<const RecvWqe*>& entries);

 private:
  CompletionRing ring() const { return {shared_, context_}; }
  SendWqe& send_entry(uint32_t entry) const { return *shared_.at<SendWqe>(static_cast<Offset>(entry - kSendMark)); }
  RecvWqe& receive_entry(uint32_t entry) const { return *shared_.at<RecvWqe>(static_cast<Offset>(entry)); }
  ReceiveQueue& queue_of(const RecvWqe& entry) const;
  bool is_due(uint32_t entry) const;
  uint32_t bring_forward_first_due(uint64_t front);
  uint64_t end() const;
  void set_consumed(uint64_t position);
  void install(Heap::Block cells, uint32_t capacity);

  Spinlock lock_;
  std::atomic<const std::atomic<uint64_t>*> next_cell_ = nullptr;
  std::atomic<uint32_t> next_lap_ = 0;
  std::span<const std::byte> likely_pocket_;
  Engine& engine_;
  SharedMemory& shared_;
  Heap::Block cells_;
  Engine::TableIndex index_;
  CqContext& context_;
};

}  // namespace uroce::engine
