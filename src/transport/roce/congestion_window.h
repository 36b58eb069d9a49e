#pragma once

#include <algorithm>
#include <cstdint>

namespace uroce::roce {

// A packet's share of a socket's buffer, in KiB. The kernel charges about that much even for an empty one.
constexpr uint32_t weight_of(uint32_t payload_bytes) { return std::max((payload_bytes + 1023) / 1024, 1U); }

// The weight of the packets that may be on their way. It doubles each round trip until the first loss or congestion
// notice. Each of those halves it, and from then on it grows slowly.
class CongestionWindow {
 public:
  static constexpr uint32_t kFirst = 64;
  static constexpr uint32_t kLeast = 16;
  static constexpr uint32_t kMost = 512;

  // The kernel may count a packet as more than twice its size, and others send to that socket too.
  static uint32_t limit_for(size_t socket_bytes) { return std::clamp<size_t>(socket_bytes / 3 / 1024, kLeast, kMost); }

  explicit CongestionWindow(uint32_t limit) : limit_(limit), size_(std::min(kFirst, limit)) {}

  uint32_t size() const { return size_; }
  uint32_t limit() const { return limit_; }

  void on_acknowledged(uint32_t weight) {
    constexpr uint32_t kStep = 4;
    signs_ignored_for_ -= std::min(signs_ignored_for_, weight);
    if (has_been_congested_ && (credit_ += weight) < size_) return;
    credit_ = 0;
    size_ = std::min(size_ + (has_been_congested_ ? kStep : weight), limit_);
  }

  void on_loss() { halve(kLeast); }
  // Nothing has been lost yet, and smaller turns would cost both ends more for each byte.
  void on_notice() { halve(std::max(limit_ / 8, kLeast)); }

 private:
  // Further signs from the packets that are on their way now are the same congestion.
  void halve(uint32_t least) {
    if (signs_ignored_for_ != 0) return;
    has_been_congested_ = true;
    signs_ignored_for_ = size_;
    size_ = std::max(size_ / 2, std::min(least, size_));
  }

  uint32_t limit_;
  uint32_t size_;
  uint32_t credit_ = 0;
  uint32_t signs_ignored_for_ = 0;
  bool has_been_congested_ = false;
};

}  // namespace uroce::roce
