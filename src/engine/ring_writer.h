// An initiator's side of a copy ring. A copy into another process's private memory takes a system call, unless that
// process makes it: so it is left in a ring, for a thread there that is polling or for its engine thread. What is
// not served soon enough the initiator takes back, and copies through the kernel. Needs the shard's lock.
#pragma once

#include "engine/ring_entry.h"
#include "engine/shared_copy.h"

namespace uroce::engine {

// A WRITE or READ that is not finished until its copy is made. They hear in the order of their entries.
class RingWaiter {
 public:
  enum class Outcome : uint8_t { kCopied, kRefused, kLost };
  // `fetched` is what a READ found. After kRefused, the reason has been noted.
  virtual void on_copy_ended(Outcome outcome, Status cause, const std::byte* fetched) noexcept = 0;

 protected:
  ~RingWaiter() = default;
};

class RingWriter final : public Task {
 public:
  // A card, too, may hold a message this short until its completion is polled. Anything else is left only with a
  // target that has been serving promptly.
  static constexpr uint32_t kLongestShort = 64;
  static constexpr uint32_t kMostParts = 4;

  RingWriter(Process& target, Shard shard) : target_(target), shard_(shard) {}

  // Before any access to the target that does not go through the ring: returns once every copy has been made.
  void settle() noexcept {
    if (next_ != reaped_) [[unlikely]]
      settle_slowly();
  }

  // Whether a message may go by the ring, in up to kMostParts entries.
  bool accepts(uint32_t length, bool is_short) noexcept {
    const bool ready = (trusted_ || (is_short && ring_ != nullptr)) && length <= kLongest && has_room_for(length);
    return ready || accepts_after_all(length, is_short);
  }
  // After that: where the data of the next entry goes, and publishing it.
  std::byte* data_for(uint32_t length) const { return data_of(entry_at(*ring_, next_), length); }
  void add(const RingFields& fields, RingWaiter* waiter) noexcept;
  void add_receive(const RingFields& fields, const InboxView& inbox, bool solicited) noexcept;
  // Has the pollers of that CQ serve the ring.
  void name_to_pollers(SharedCq* cq) const noexcept {
    if (cq != nullptr && (cq->watched_rings.load() & watch_bit_) == 0) [[unlikely]]
      cq->watched_rings |= watch_bit_;
  }
  // Whether the target is on trial, so that the caller must settle.
  bool is_probing() const { return probing_; }
  // False once the target has left a completion in the ring for long.
  bool is_polled() const { return is_polled_; }

  // With the ring settled; see CopySharer. The pollers of `cq` may help.
  bool offer_copy(mem::Direction direction, uint64_t address, mem::Piece piece, SharedCq* cq);
  bool finish_offered_copy() { return sharer_.finish(target_, ring_->shared_copy); }

  void run() noexcept override;
  void hurry() noexcept override {
    if (waiters_ != 0) settle();
    run();
  }
  // From the engine thread.
  void on_target_gone() noexcept;

 private:
  static constexpr uint32_t kLongest = 4 << 10;

  // What we know of the entry at one line, which the target cannot have changed.
  struct Entry {
    RingWaiter* waiter;
    CqAddress cq;
    uint16_t length;
    bool solicited;
  };

  Entry& record_at(uint32_t position) const { return (*entries_)[position % CopyRing::kLines]; }
  bool has_room_for(uint32_t length) const {
    return next_ + ring_lines_for(length) + 2 * kMostParts - reaped_ <= CopyRing::kLines;
  }
  [[gnu::noinline]] bool accepts_after_all(uint32_t length, bool is_short) noexcept;
  void ask_for_ring();
  void open(Process::RingGrant grant);
  bool may_probe();
  Duration patience() const;
  void distrust();
  [[gnu::noinline]] void schedule() noexcept;
  void look_after_receives(Instant now);

  bool reap() noexcept;
  void advance_to(uint32_t position) noexcept;
  template <class Condition>
  bool wait_until(Condition condition);
  [[gnu::noinline]] void settle_slowly() noexcept;
  void take_back() noexcept;
  void wait_for_server();
  bool take_back_first(bool& part_failed);
  void give_up(RingWaiter::Outcome outcome);

  CopyRing* ring_ = nullptr;
  uint32_t next_ = 0;    // Positions count lines.
  uint32_t reaped_ = 0;  // All before it is done.
  uint32_t waiters_ = 0;
  bool trusted_ = false;
  bool probing_ = false;
  bool polls_drive_us_ = false;
  bool is_polled_ = true;
  uint64_t watch_bit_ = 0;
  std::unique_ptr<std::array<Entry, CopyRing::kLines>> entries_;
  Process& target_;
  Shard shard_;
  uint32_t index_ = 0;
  uint32_t served_ = 0;                      // As last read.
  std::optional<uint32_t> served_when_cut_;  // When a stopped server was last found to have made one copy more.

  CopySharer sharer_;
  Instant next_wake_at_{};
  uint32_t messages_without_ring_ = 0;
  uint32_t shunned_for_ = 0;  // This many more messages.
  uint32_t next_shunning_ = 0;
  uint32_t trusted_from_ = 0;
  Instant shunned_since_{};
  Instant due_ = kNever;  // When the oldest entry has waited long enough.
  uint32_t due_before_ = 0;
};

inline void RingWriter::add(const RingFields& fields, RingWaiter* waiter) noexcept {
  const auto length = static_cast<uint32_t>(fields.length);
  RingEntry& entry = entry_at(*ring_, next_);
  Entry& record = record_at(next_);
  record.waiter = waiter;
  record.length = static_cast<uint16_t>(length);
  entry.fields = fields;
  // An event needs a full fence: either the poller sees the entry, or we see that it has armed its CQ.
  const uint64_t stamp = stamp_for(fields, next_);
  waiter != nullptr ? entry.stamp.store(stamp, std::memory_order_release) : void(entry.stamp.exchange(stamp));
  next_ += ring_lines_for(length);
  waiters_ += waiter != nullptr ? 1 : 0;
  // The target read these lines a lap ago. The very next is left alone, since the target is about to watch it.
  for (uint32_t line = 0; line < ring_lines_for(length); ++line)
    __builtin_prefetch(&entry_at(*ring_, next_ + 8 + line), 1);
  if (waiter != nullptr ? !polls_drive_us_ : !is_in_backlog()) [[unlikely]]
    schedule();
}

inline void RingWriter::add_receive(const RingFields& fields, const InboxView& inbox, bool solicited) noexcept {
  record_at(next_).cq = inbox.cq;
  record_at(next_).solicited = solicited;
  add(fields, nullptr);
  name_to_pollers(inbox.shared_cq);
}

}  // namespace uroce::engine
