// The target's side of its copy rings; see ring_writer.h. Any thread may serve them.
#pragma once

#include "engine/ring_entry.h"
#include "engine/scope.h"
#include "engine/shared_copy.h"

namespace uroce::engine {

using QpTable = IdTable<QpId, QpContext>;

class RingReader : Immovable {
 public:
  RingReader(Process& self, const QpTable& qps) : self_(self), qps_(qps) {}

  ProcessId initiator() const { return initiator_; }
  // Its identity is all zeros if we have not met it.
  void open(ProcessId initiator, const shm::Identity& identity, shm::Heap::Block block);
  // Serves all that its initiator left, also if that died while it was taking entries back.
  void finish_for(ProcessId dead);
  void close();

  // A hint that needs no lock.
  bool looks_idle() const noexcept {
    CopyRing* ring = ring_.load(std::memory_order_acquire);
    const uint32_t position = position_.load(std::memory_order_relaxed);
    return ring == nullptr || (static_cast<uint32_t>(entry_at(*ring, position).stamp.load()) != position &&
                               ring->control.load() == control_.load(std::memory_order_relaxed) &&
                               ring->shared_copy.stage.load(std::memory_order_relaxed) != shm::SharedCopy::kOffered);
  }
  // A reader at the heels of a stream takes each line from its writer, and slows it severalfold. So after finding
  // several messages we let more gather. This waits for that microsecond, unless it `may_pass`.
  bool is_time_to_look(bool may_pass) noexcept {
    return next_look_at_.load(std::memory_order_relaxed) == Instant{} || wait_for_next_look(may_pass);
  }
  // Makes the copies that are there. False if some must wait: the initiator is taking them back, or this is a signal
  // handler that interrupted a poll.
  bool serve() noexcept;
  // Serves, and tells whether no entry is left that the scope covers.
  bool drain(const Scope& scope) noexcept;
  uint32_t position() const { return position_.load(std::memory_order_relaxed); }
  void set_attended(bool attended) const noexcept;

 private:
  enum class Stop : uint8_t { kEmpty, kRevoked, kCqBusy, kCqOurs };

  [[gnu::noinline]] bool wait_for_next_look(bool may_pass) noexcept;
  Stop serve_locked(CopyRing& ring) noexcept UROCE_REQUIRES(lock_);
  Stop serve_entries(CopyRing& ring, uint64_t control, CompletionQueue*& locked) noexcept UROCE_REQUIRES(lock_);
  void follow(uint64_t control) noexcept UROCE_REQUIRES(lock_);
  // Empty if the ring has been revoked; else whether the memory was there.
  std::optional<bool> copy(CopyRing& ring, uint64_t control, RingEntry& entry, const RingFields& fields,
                           uint32_t end) noexcept;
  [[gnu::cold, gnu::noinline]] std::optional<bool> force(CopyRing& ring, uint64_t control, RingEntry& entry,
                                                         const RingFields& fields, uint32_t end) noexcept;
  [[gnu::cold, gnu::noinline]] void report_garbage(CopyRing& ring) UROCE_REQUIRES(lock_);

  std::atomic<CopyRing*> ring_ = nullptr;
  std::atomic<uint32_t> position_ = 0;
  std::atomic<uint64_t> control_ = 0;  // As it was when last seen open.
  std::atomic<Instant> next_look_at_{};
  Spinlock lock_;
  uint32_t messages_served_ UROCE_GUARDED_BY(lock_) = 0;  // In this look.
  std::optional<mem::KernelCopy> initiators_memory_ UROCE_GUARDED_BY(lock_);
  bool part_failed_ UROCE_GUARDED_BY(lock_) = false;
  bool initiator_died_ UROCE_GUARDED_BY(lock_) = false;
  Process& self_;
  const QpTable& qps_;
  std::atomic<ProcessId> initiator_ = ProcessId::kNone;
  shm::Heap::Block block_;
};

class RingReaders : Immovable {
 public:
  RingReaders(Process& self, shm::Heap& heap, const QpTable& qps) : self_(self), heap_(heap), qps_(qps) {}

  // Of each ring whose index modulo 64 has a bit. Gives the bits of those that could not be finished.
  // A caller that has enough completions `may_pass` over a stream.
  uint64_t serve(uint64_t watched, bool may_pass = false) noexcept {
    uint64_t unfinished = 0;
    const uint32_t count = count_.load(std::memory_order_acquire);
    for (; watched != 0; watched &= watched - 1) {
      for (uint32_t index = std::countr_zero(watched); index < count; index += 64) {
        RingReader& reader = *readers_[index];
        if (reader.is_time_to_look(may_pass) && !reader.looks_idle() && !reader.serve())
          unfinished |= uint64_t{1} << index % 64;
      }
    }
    return unfinished;
  }
  // The initiator of a ring that still holds an entry within the scope, if any does.
  ProcessId drain(const Scope& scope) noexcept;
  void finish_for_the_dead(const std::function<bool(ProcessId)>& has_died);

  // The rest is for the engine thread.

  struct Grant {
    uint32_t index;
    Offset ring;
  };
  // Empty if there is none to spare.
  std::optional<Grant> grant(ProcessId initiator, const shm::Identity& identity);
  void close_those_of(ProcessId initiator);

  void attend_to(uint32_t index);
  // Serves the rings that it attends to for some microseconds. False once they are idle, or if it is to `give_up`.
  bool spin(bool give_up);

 private:
  Process& self_;
  shm::Heap& heap_;
  const QpTable& qps_;
  std::atomic<uint32_t> count_ = 0;
  std::array<std::unique_ptr<RingReader>, 256> readers_;  // They are used again, and never freed.
  std::vector<RingReader*> attended_;
  Instant idle_at_{};
};

}  // namespace uroce::engine
