// A message that travels beside its completion and is put in place at the poll, as short ones are on ConnectX. That
// saves the copied tier its system call.
#pragma once

#include <cstring>
#include <span>

#include "engine/keys.h"
#include "engine/process.h"
#include "mem/address_space.h"

namespace uroce::engine {

// The message follows it.
struct Pocket {
  static constexpr uint8_t kFlag = 0x80;  // In a receive's wc_flags. Its byte_len is then the pocket's Offset.
  // A card puts anything longer in place at once, so a longer pocket must be emptied before anyone could tell.
  static constexpr uint32_t kLongestShort = 56;

  uint64_t address;
  uint32_t length;
  std::atomic<bool> full;

  // A long message begins on a line of its own, which makes both copies faster.
  static constexpr uint32_t lead_for(uint32_t length) { return length > kLongestShort ? kCacheLine : sizeof(Pocket); }
  static constexpr uint32_t lines_for(uint32_t length) {
    return (lead_for(length) + length + kCacheLine - 1) / kCacheLine;
  }
  std::byte* bytes() { return reinterpret_cast<std::byte*>(this) + lead_for(length); }
  // Where its initiator would put another of the same length.
  std::span<const std::byte> successor() const {
    const size_t size = size_t{lines_for(length)} * kCacheLine;
    return {reinterpret_cast<const std::byte*>(this) + size, size};
  }
};

inline bool takes_pockets(const Mkey& key) { return key.span_count == 0 && is_pinned_region(key); }

// One initiator's pockets in one process. It fills them in turn, during an EpochGuard; pollers empty them in any order.
class Pockets {
 public:
  Pockets(const Process& process, Initiator initiator)
      : shared_(process.shared()),
        epoch_(initiator.epoch_at(process)),
        ring_(shared_.pockets[index_of(initiator.peer_id)][static_cast<size_t>(initiator.shard)]) {}

  bool make_room(uint32_t length) {
    while (epoch_.next_pocket + Pocket::lines_for(length) - epoch_.oldest_pocket > PocketRing::kLines) {
      const Pocket& oldest = at(epoch_.oldest_pocket);
      if (oldest.full.load(std::memory_order_acquire)) return false;
      epoch_.oldest_pocket += Pocket::lines_for(oldest.length);
    }
    return true;
  }

  // After make_room. `lkey` is the receive's.
  Pocket& take(uint32_t lkey, uint64_t address, uint32_t length) {
    std::atomic<bool>& pocketed = shared_.keys[key_index(lkey)].pocketed;
    if (!pocketed.load(std::memory_order_relaxed)) pocketed = true;
    Pocket& pocket = *new (&at(epoch_.next_pocket)) Pocket{address, length, true};
    epoch_.next_pocket += Pocket::lines_for(length);
    return pocket;
  }
  // Takes the lines that a message like the last would need from the poller's cache, while nobody waits for that.
  void prepare_next(uint32_t length) {
    for (uint32_t line = 0; line <= Pocket::lines_for(length); ++line)
      __builtin_prefetch(&at(epoch_.next_pocket + line), 1);
  }

  uint32_t next_position() const { return epoch_.next_pocket; }
  bool is_full(uint32_t position) {
    return position - epoch_.oldest_pocket < epoch_.next_pocket - epoch_.oldest_pocket &&
           at(position).full.load(std::memory_order_acquire);
  }

 private:
  Pocket& at(uint32_t position) {
    return *reinterpret_cast<Pocket*>(&ring_.bytes[position % PocketRing::kLines * kCacheLine]);
  }

  SharedMemory& shared_;
  ReaderEpoch& epoch_;
  PocketRing& ring_;
};

}  // namespace uroce::engine
