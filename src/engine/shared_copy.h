// A long copy through the kernel is faster when the target makes a part of it meanwhile, on a core that would be idle.
// The initiator stays in its epoch throughout, and makes that part itself if nobody comes.
#pragma once

#include "engine/process.h"

namespace uroce::engine {

// The initiator's side. Needs the shard's lock.
class CopySharer {
 public:
  static constexpr uint32_t kShortest = 48 << 10;
  static constexpr uint32_t kLongest = 1 << 20;  // A poll that helps is held up for half of it.

  // False if the target is not worth asking now. Else finish() must follow.
  bool offer(Process& target, shm::SharedCopy& copy, mem::Direction direction, uint64_t address, mem::Piece piece);
  // True if the target has made the copy. Either way, it touches those bytes no more.
  bool finish(Process& target, shm::SharedCopy& copy);
  // Whether the last offer found nobody.
  bool was_ignored() const { return misses_ != 0; }

 private:
  bool wait_for_helper(const Process& target, shm::SharedCopy& copy) const;

  uint32_t misses_ = 0;
  Instant offered_at_{};
  Instant next_offer_at_{};
};

// The target's side. `initiator` reaches the initiator's memory.
[[gnu::noinline]] void help_with(shm::SharedCopy& copy, mem::KernelCopy& initiator) noexcept;

}  // namespace uroce::engine
