// Checking a key. Any process may do this, during an EpochGuard; the owner may also under a shard lock.
#pragma once

#include "base/status.h"
#include "engine/layout.h"
#include "mem/address_space.h"

namespace uroce::engine {

// Set on regions and not on windows, whose keys are for peers only.
inline constexpr uint32_t kAccessLocalRead = 1U << 30;

// Key layout: 3 bits of generation, 21 of index, and 8 that the program may choose for a window.
constexpr uint32_t key_index(uint32_t key) { return key >> 8 & (kKeyTableSize - 1); }

struct KeyUse {
  uint32_t key;
  uint32_t right;
  PdId pd;
  QueueNumber qpn;
  uint64_t iova;
  uint64_t length;
};

constexpr bool is_window(const Mkey& entry) {
  return entry.kind == KeyKind::kWindow1 || entry.kind == KeyKind::kWindow2;
}

// Its memory was there when it was registered.
constexpr bool is_pinned_region(const Mkey& entry) {
  return entry.kind == KeyKind::kRegion && (entry.access & IBV_ACCESS_ON_DEMAND) == 0;
}

constexpr bool covers(const Mkey& entry, uint64_t iova, uint64_t length) {
  return iova >= entry.iova && length <= entry.length && iova - entry.iova <= entry.length - length;
}

// Null if the key does not allow this use.
inline const Mkey* look_up(const SharedMemory& shared, const KeyUse& use) {
  const Mkey& entry = shared.keys[key_index(use.key)];
  const bool allowed = entry.key.load(std::memory_order_acquire) == use.key && entry.pd == use.pd &&
                       (entry.access & use.right) == use.right && covers(entry, use.iova, use.length) &&
                       (entry.only_qp.raw() == 0 || entry.only_qp == use.qpn) && use.key != 0;
  return allowed ? &entry : nullptr;
}

// Why look_up gave null.
[[gnu::cold]] Status key_refusal(const SharedMemory& shared, KeyUse use) noexcept;

inline mem::Place place_of(SharedMemory& shared, const Mkey& entry, uint64_t iova, uint64_t length) {
  return {shared.at<mem::Span>(entry.spans), entry.span_count, entry.address + (iova - entry.iova), length};
}

// Unbinds the type 2 window that `qp` bound. Visits that began earlier may still be using it.
Status invalidate_window(SharedMemory& shared, uint32_t key, PdId pd, QueueNumber qp) noexcept;

}  // namespace uroce::engine
