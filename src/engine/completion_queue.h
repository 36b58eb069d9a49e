// The owner's side of a CQ. Completions wait in a private list; those that responders publish in the shared ring, or
// leave in a copy ring, join it when the owner next looks.
#pragma once

#include "engine/completion_channel.h"
#include "engine/cq_events.h"
#include "engine/engine.h"
#include "engine/receive_queue.h"

namespace uroce::engine {

struct SendWqe;

class CompletionQueue : Immovable {
 public:
  // These two need the control lock. `channel` may be null.
  CompletionQueue(Engine& engine, uint32_t capacity, bool timestamps, CompletionChannel* channel,
                  EventHandler* handler);
  ~CompletionQueue() { retire(); }

  const CqAddress& address() const { return address_; }
  SharedCq& shared() const { return shared_; }
  uint32_t capacity() const { return capacity_; }
  EventHandler* handler() const { return handler_; }
  Spinlock& lock() UROCE_LOCK_RULE(lock_returned(lock_)) { return lock_; }

  // Makes the copies that peers have left for our pollers, at least as many as make `wanted` completions.
  void serve_rings(size_t wanted = SIZE_MAX) noexcept {
    if (const uint64_t watched = shared_.watched_rings.load(); watched != 0) serve_watched(watched, wanted);
  }
  // A hint that needs no lock.
  bool looks_empty() const {
    return first_.load(std::memory_order_relaxed) == nullptr &&
           next_cell_.load(std::memory_order_relaxed)->load() >> 32 != next_lap_.load(std::memory_order_relaxed);
  }
  // `detail`, if given, is that of the last completion.
  int take(std::span<ibv_wc> completions, CqeDetail* detail) noexcept;

  [[gnu::flatten, gnu::noinline]] void add_send(SendWqe& wqe) noexcept;
  // These two need lock(). The first keeps the order of a QP's receives, and must precede the second.
  void take_in_published() noexcept UROCE_REQUIRES(lock_) {
    if (ring_.cell(consumed_).load(std::memory_order_acquire) >> 32 == ring_.lap(consumed_)) take_in_cells();
  }
  void add_receive(Receive& receive, const shm::ReceiveCqe& cqe) noexcept UROCE_REQUIRES(lock_);

  // Tells the newest completion that an event should have come for from any other, or is 0.
  uint64_t mark_newest(bool solicited_only) noexcept;
  bool holds(uint64_t mark) noexcept;

  void arm(bool solicited_only) noexcept;
  bool is_armed() const {
    return address_.channel != ChannelId::kNone && shared_.arming.load().armed != shm::Arming::kNo;
  }
  // For the channel, under its lock. `others_wait` if its signal may have been another event's.
  uint32_t unread_events() const { return (shared_.arming.load().raised - events_taken_) & shm::Arming::kCountMask; }
  void take_event(bool others_wait) noexcept;

  // The rest needs the control lock.

  // Spends its arming, if it is armed.
  void raise_event() noexcept;
  // Signals the events that their producers left to us, or have been too long about.
  void look_after_events(bool producer_died);
  // It gets no more events.
  void retire();

  // False if it holds more.
  bool resize(uint32_t capacity);
  // Drops the completions of a QP or an XRC SRQ, as destroying or resetting it must.
  void purge(QpId qp);
  void purge(const ReceiveQueue& srq);
  // Runs `work` while nobody polls. It may report receives that were held back.
  void with_receives(const std::function<void(const std::function<void(Receive&)>&)>& work);

 private:
  struct Cells {
    shm::Heap::Block block;
    uint32_t order;
  };

  Cells allocate_cells(uint32_t capacity) const;
  void install(Cells cells, uint32_t capacity) UROCE_REQUIRES(lock_);
  void serve_watched(uint64_t watched, size_t wanted) noexcept;
  [[gnu::flatten, gnu::noinline]] void take_in_cells() noexcept UROCE_REQUIRES(lock_);
  void take_in(Offset wqe) UROCE_REQUIRES(lock_);
  bool append(Cqe& cqe) noexcept UROCE_REQUIRES(lock_);
  void publish_limit() noexcept UROCE_REQUIRES(lock_);
  void purge_if(const std::function<bool(const Cqe&)>& is_doomed);

  Spinlock lock_;
  std::atomic<Cqe*> first_ = nullptr;
  Cqe* last_ UROCE_GUARDED_BY(lock_) = nullptr;
  uint32_t size_ UROCE_GUARDED_BY(lock_) = 0;
  std::atomic<uint32_t> size_hint_ = 0;  // For those who hold no lock.
  uint32_t capacity_ = 0;
  uint64_t consumed_ UROCE_GUARDED_BY(lock_) = 0;
  CompletionRing ring_ UROCE_GUARDED_BY(lock_);
  std::atomic<const std::atomic<uint64_t>*> next_cell_ = nullptr;
  std::atomic<uint32_t> next_lap_ = 0;
  std::atomic<uint32_t> polls_of_many_rings_ = 0;
  Engine& engine_;
  shm::Heap::Block block_;
  SharedCq& shared_;
  Engine::Entry<CqId> id_;
  CqAddress address_;
  CompletionChannel* channel_;
  EventHandler* handler_;
  std::vector<shm::Heap::Block> cells_;  // A producer that was stopped may yet look at those from before a resize.
  std::atomic<uint32_t> events_taken_ = 0;
  std::optional<std::pair<uint32_t, Instant>> unsignalled_since_;  // With the count of those that were signalled.
};

}  // namespace uroce::engine
