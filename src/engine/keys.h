// Checking a key. Any process may do this, during an epoch; the owner may also under a shard lock.
#pragma once

#include "base/status.h"
#include "engine/process.h"

namespace uroce::engine {

// Set on regions and not on windows, whose keys are for peers only.
inline constexpr uint32_t kAccessLocalRead = 1U << 30;

// Set on an indirect key that a peer may invalidate.
inline constexpr uint32_t kAccessRemoteInvalidate = 1U << 29;
// An indirect key's only_qp. So it allows nothing directly, and only the slow side of each check need know of it.
inline constexpr auto kNoQp = static_cast<QpId>(UINT32_MAX);
// In an epoch that goes through an indirect key, and so may be using any. No key has index 0.
inline constexpr uint32_t kAnyKey = 0xfe;

// Key layout: 3 bits of generation, 21 of index, and 8 that the program may choose for a window.
inline constexpr uint32_t kKeyTableSize = 1 << 21;
constexpr uint32_t key_index(uint32_t key) { return key >> 8 & (kKeyTableSize - 1); }
// EFA's rings hold 24 bits of an lkey. So there a key's low byte repeats its top one.
constexpr uint32_t whole_key(uint32_t low_bits) { return (low_bits & 0xff'ffff) | low_bits << 24; }

struct KeyUse {
  uint32_t key;
  uint32_t right;
  PdId pd;
  QpId qp;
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
  const uint64_t offset = iova - entry.iova;  // No key wraps around, so an address before it gives a huge one.
  return offset <= entry.length && length <= entry.length - offset;
}

[[gnu::always_inline]] constexpr bool allows(const Mkey& entry, const KeyUse& use) {
  return entry.pd == use.pd && (entry.access & use.right) == use.right && covers(entry, use.iova, use.length) &&
         (entry.only_qp == QpId::kNone || entry.only_qp == use.qp);
}

// In the owner's address space.
constexpr uint64_t address_at(const Mkey& entry, uint64_t iova) { return entry.address + (iova - entry.iova); }

// A private copy of a key that is in force.
struct KeyView : Mkey {
  // False if it is not.
  bool read(const Process& process, uint32_t wanted) noexcept;

  static inline constinit shm::Sealed<Mkey> no_entry{};  // It never has the seal below.
  shm::Sealed<Mkey>* entry = &no_entry;
  shm::Seal seal{1};
  mem::Region region{};
};

// The keys that one initiator used last. Using one again costs one load from shared memory.
class KeyCache {
 public:
  // Null if the key does not allow this use. It holds until the next call.
  KeyView* look_up(const Process& process, const KeyUse& use) noexcept {
    KeyView* place = &views_[key_index(use.key) % views_.size()];
    asm("" : "+r"(place));  // Else the compiler works the address out again for each field.
    KeyView& view = *place;
    if (view.key != use.key || !view.entry->has(view.seal)) [[unlikely]] {
      if (!view.read(process, use.key)) return nullptr;
    }
    return allows(view, use) ? &view : nullptr;
  }

 private:
  std::array<KeyView, 8> views_{};
};

// Whether WRITEs with that key may overtake each other.
bool has_relaxed_ordering(const Process& process, uint32_t key) noexcept;

// Why a key does not allow a use.
[[gnu::cold, gnu::noinline]] Status key_refusal(const Process& process, KeyUse use) noexcept;
// For an on-demand key. `needed` is one of ibv_odp_transport_cap_bits.
[[gnu::noinline]] Status check_paging(uint32_t key, uint32_t odp_caps, uint32_t needed) noexcept;
[[gnu::cold, gnu::noinline]] Status memory_gone(uint32_t key, uint64_t iova) noexcept;
[[gnu::cold, gnu::noinline]] Status local_memory_gone() noexcept;

// Unbinds the type 2 window that `qp` bound, or frees an indirect key. Epochs that began earlier may still be using it.
enum class Invalidator : uint8_t { kOwner, kPeer };
[[gnu::noinline]] Status invalidate_key(const Process& process, uint32_t key, PdId pd, QpId qp,
                                        Invalidator by) noexcept;

}  // namespace uroce::engine
