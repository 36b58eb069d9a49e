#include "engine/completion_ring.h"

#include <chrono>

namespace uroce::engine {
namespace {

constexpr uint32_t kPublished = 0;
constexpr uint32_t kResized = UINT32_MAX;

// Gives one of the two above, or a failure.
uint32_t publish_in(const CompletionRing& ring, Offset receive) {
  for (uint64_t position = ring->tail_hint.load(std::memory_order_relaxed);;) {
    if (position >= ring->room_until.load(std::memory_order_acquire)) [[unlikely]] {
      const uint64_t limit = ring->limit.load(std::memory_order_acquire);
      if (position >= limit) return SharedCq::kOverflowed;
      ring->room_until.store(std::min(limit, position + CompletionRing::kRoomPerLook), std::memory_order_release);
    }
    std::atomic<uint64_t>& cell = ring.cell(position);
    uint64_t found = cell.load(std::memory_order_acquire);
    if (static_cast<uint32_t>(found >> 32) + 1 == ring.lap(position) &&
        cell.compare_exchange_strong(found, ring.word(position, receive))) [[likely]] {
      ring->tail_hint.store(position + 1, std::memory_order_relaxed);
      return kPublished;
    }
    if (found == ring.word(position, shm::CqCells::kReplaced)) return kResized;
    if (found >> 32 == ring.lap(position)) {
      ++position;  // Filled by another producer.
    } else if (const uint64_t consumed = ring->consumed; consumed > position) {
      position = consumed;  // The hint was laps out of date.
    } else {
      return SharedCq::kGarbled;
    }
  }
}

}  // namespace

[[gnu::noinline]] uint64_t device_time() {
  return std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
}

void report_cq_failure(const Process& process, const CqAddress& address, SharedCq& cq, uint32_t failure) noexcept {
  uint32_t none = 0;
  cq.failure.compare_exchange_strong(none, failure);
  process.signal(address.id);
}

bool publish(const Process& process, const CqAddress& address, SharedCq& cq, Offset receive) noexcept {
  uint32_t outcome = cq.failure.load(std::memory_order_relaxed);
  for (uint64_t tried = 0; outcome == kPublished || outcome == kResized;) {
    const uint64_t cells = cq.cells.load(std::memory_order_acquire);
    const CompletionRing ring{process, cq};
    outcome = ring && cells != std::exchange(tried, cells) ? publish_in(ring, receive) : SharedCq::kGarbled;
    if (outcome == kPublished) [[likely]]
      return true;
  }
  report_cq_failure(process, address, cq, outcome);
  return false;
}

}  // namespace uroce::engine
