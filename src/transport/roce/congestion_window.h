#pragma once

#include <algorithm>

#include "base/ids.h"

namespace uroce::roce {

// How many packets may be unacknowledged. Halves on loss or a congestion notice, and grows by one each round trip.
class CongestionWindow {
 public:
  // A receiving socket holds about this much on a stock kernel.
  static constexpr uint32_t kMostBytes = 256 << 10;
  static constexpr uint32_t kMostPackets = 256;
  static constexpr uint32_t kFewestPackets = 4;

  explicit CongestionWindow(uint32_t mtu) : limit_(std::min(kMostBytes / mtu, kMostPackets)), packets_(limit_) {}

  uint32_t packets() const { return packets_; }

  void on_acknowledged(uint32_t count) {
    signs_ignored_for_ -= std::min(signs_ignored_for_, count);
    if ((credit_ += count) < packets_) return;
    credit_ = 0;
    packets_ = std::min(packets_ + 1, limit_);
  }

  // Further signs from the packets that are in flight now are the same congestion.
  void on_congestion(uint32_t in_flight) {
    if (signs_ignored_for_ != 0) return;
    signs_ignored_for_ = in_flight;
    packets_ = std::max(packets_ / 2, kFewestPackets);
  }

 private:
  uint32_t limit_;
  uint32_t packets_;
  uint32_t credit_ = 0;
  uint32_t signs_ignored_for_ = 0;
};

}  // namespace uroce::roce
