// The ring by which a responder in any process hands a completed receive to its CQ. It takes no lock, so a peer may
// die or stop at any instruction.
#pragma once

#include "engine/process.h"

namespace uroce::engine {

// The device's clock: nanoseconds since the epoch.
uint64_t device_time();

class CompletionRing {
 public:
  // Producers take this much room at a time, so only a CQ that is nearly full need look at their line.
  static constexpr uint64_t kRoomPerLook = 32;

  static constexpr uint64_t bytes_for(uint32_t order) { return sizeof(shm::CqCells) + (sizeof(uint64_t) << order); }
  CompletionRing() = default;
  CompletionRing(shm::CqCells* cells, uint32_t order) : cells_(cells), order_(order) {}
  // Empty if the CQ's word leads nowhere.
  CompletionRing(const Process& process, const SharedCq& cq) {
    const uint64_t word = cq.cells.load(std::memory_order_acquire);
    order_ = word >> 32 & 31;
    cells_ = process.shared().at<shm::CqCells>(static_cast<Offset>(word), bytes_for(order_));
  }
  explicit operator bool() const { return cells_ != nullptr; }

  shm::CqCells* operator->() const { return cells_; }
  std::atomic<uint64_t>& cell(uint64_t position) const {
    return reinterpret_cast<std::atomic<uint64_t>*>(cells_ + 1)[position & ((uint64_t{1} << order_) - 1)];
  }
  uint32_t lap(uint64_t position) const { return static_cast<uint32_t>(position >> order_) + 1; }
  uint64_t word(uint64_t position, Offset entry) const {
    return uint64_t{lap(position)} << 32 | static_cast<uint32_t>(entry);
  }

 private:
  shm::CqCells* cells_ = nullptr;
  uint32_t order_ = 0;
};

[[gnu::cold, gnu::noinline]] void report_cq_failure(const Process& process, const CqAddress& address, SharedCq& cq,
                                                    uint32_t failure) noexcept;

// The poller has the line. Asking for it early overlaps the wait with placing the data.
inline void prepare_to_publish(const Process& process, const SharedCq& cq) noexcept {
  if (const CompletionRing ring{process, cq})
    __builtin_prefetch(&ring.cell(ring->tail_hint.load(std::memory_order_relaxed)), 1);
}

// False if the CQ has failed.
bool publish(const Process& process, const CqAddress& address, SharedCq& cq, Offset receive) noexcept;

}  // namespace uroce::engine
