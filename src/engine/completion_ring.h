// The producer's side of a CQ. It takes no lock, so a peer may die or stop at any instruction.
#pragma once

#include "engine/process.h"

namespace uroce::engine {

// Queue entries are aligned, which leaves the lowest bit of their Offset to tell sends from receives.
inline constexpr uint32_t kSendMark = 1;

// The device's clock: nanoseconds since the epoch.
uint64_t device_time();

class CompletionRing {
 public:
  CompletionRing(SharedMemory& shared, const CqContext& cq)
      : cells_(shared.at<std::atomic<uint64_t>>(cq.ring)), order_(cq.ring_order) {}

  std::atomic<uint64_t>& cell(uint64_t position) const { return cells_[position & ((uint64_t{1} << order_) - 1)]; }
  uint32_t lap(uint64_t position) const { return static_cast<uint32_t>(position >> order_) + 1; }
  uint64_t word(uint64_t position, uint32_t entry) const { return uint64_t{lap(position)} << 32 | entry; }

  // 0 if nothing is there yet.
  uint32_t entry_at(uint64_t position) const {
    const uint64_t found = cell(position).load(std::memory_order_acquire);
    return found >> 32 == lap(position) ? static_cast<uint32_t>(found) : 0;
  }
  void overwrite(uint64_t position, uint32_t entry) const {
    cell(position).store(word(position, entry), std::memory_order_relaxed);
  }

 private:
  std::atomic<uint64_t>* cells_;
  uint32_t order_;
};

[[gnu::cold]] void report_overflow(const Process& process, CqContext& cq) noexcept;
// Spends the CQ's arming on one event.
void notify(const Process& process, CqContext& cq) noexcept;
void notify_if_armed(const Process& process, CqContext& cq, bool solicited) noexcept;

// The poller has the line. Asking for it early overlaps the wait with placing the data.
inline void prepare_to_publish(const Process& process, const CqContext& cq) noexcept {
  __builtin_prefetch(&CompletionRing{process.shared(), cq}.cell(cq.tail_hint.load(std::memory_order_relaxed)), 1);
}

// An error completion counts as solicited. False if the CQ has overflowed.
inline bool publish(const Process& process, CqContext& cq, uint32_t entry, bool solicited) noexcept {
  const CompletionRing ring{process.shared(), cq};
  if (cq.overflowed.load(std::memory_order_relaxed)) [[unlikely]]
    return false;
  for (uint64_t position = cq.tail_hint.load(std::memory_order_relaxed);;) {
    std::atomic<uint64_t>& cell = ring.cell(position);
    uint64_t found = cell.load(std::memory_order_acquire);
    if (static_cast<uint32_t>(found >> 32) + 1 != ring.lap(position)) {
      ++position;  // Filled by another producer.
      continue;
    }
    if (position >= cq.room_until.load(std::memory_order_acquire)) {
      const uint64_t room_until = cq.consumed.load(std::memory_order_acquire) + cq.capacity;
      if (position >= room_until) {
        report_overflow(process, cq);
        return false;
      }
      cq.room_until.store(room_until, std::memory_order_release);
    }
    if (cell.compare_exchange_strong(found, ring.word(position, entry))) {
      cq.tail_hint.store(position + 1, std::memory_order_relaxed);
      break;
    }
  }
  if (cq.armed.load() != CqContext::Armed::kNo) [[unlikely]]
    notify_if_armed(process, cq, solicited);
  return true;
}

}  // namespace uroce::engine
