#pragma once

#include <cstdint>
#include <deque>
#include <optional>

namespace uroce {

// Hands out the indexes first..last, beginning anywhere among them. A returned index rests for a while, so that a
// stale number rarely names a new object, yet the part of a table that is ever touched stays small.
class IndexPool {
 public:
  IndexPool(uint32_t first, uint32_t last, uint64_t start)
      : first_(first), count_(last - first + 1), start_(start % count_) {}

  std::optional<uint32_t> take() {
    if (fresh_taken_ < count_ && resting_.size() < kResting) return first_ + (start_ + fresh_taken_++) % count_;
    if (resting_.empty()) return std::nullopt;
    const uint32_t index = resting_.front();
    resting_.pop_front();
    return index;
  }
  void give_back(uint32_t index) { resting_.push_back(index); }

 private:
  static constexpr size_t kResting = 1024;
  uint32_t first_;
  uint32_t count_;
  uint32_t start_;
  uint32_t fresh_taken_ = 0;
  std::deque<uint32_t> resting_;
};

}  // namespace uroce
