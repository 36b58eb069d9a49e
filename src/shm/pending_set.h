// How any process asks an owner to look at one of its objects. Nobody waits, and no request is lost: when the cells
// run out, the owner looks at everything.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace uroce::shm {

template <uint32_t kCells>
class PendingSet {
 public:
  // `id` is not 0.
  void raise(uint32_t id) noexcept {
    uint32_t found = 0;
    if (!cells_[next_++ % kCells].compare_exchange_strong(found, id) && found != id) overflowed_ = 1;
  }

  // Visits the ids, oldest first. False if there were others that found no cell.
  template <class Callback>
  [[nodiscard]] bool take_all(Callback visit) {
    const bool complete = overflowed_ == 0 || overflowed_.exchange(0) == 0;
    for (uint32_t index = 0, oldest = next_ % kCells; index < kCells; ++index) {
      std::atomic<uint32_t>& cell = cells_[(oldest + index) % kCells];
      if (const uint32_t id = cell == 0 ? 0 : cell.exchange(0); id != 0) visit(id);
    }
    return complete;
  }
  void raise_all() noexcept { overflowed_ = 1; }

 private:
  std::atomic<uint32_t> next_;
  std::atomic<uint32_t> overflowed_;
  std::array<std::atomic<uint32_t>, kCells> cells_;
};

}  // namespace uroce::shm
