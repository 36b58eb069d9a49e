#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace uroce::net {

enum class Counter : uint8_t {
  kSent,
  kReceived,
  kResent,
  kMalformed,
  kBadIcrc,
  kNoQp,
  kWrongSource,
  kCnpSent,
  kCnpReceived,
  kCmUnexpected,
  kCmBacklogFull
};

// Their files under a port's hw_counters.
inline constexpr auto kCounterNames = std::to_array<std::string_view>(
    {"packets_sent", "packets_received", "packets_retransmitted", "dropped_malformed", "dropped_bad_icrc",
     "dropped_no_qp", "dropped_wrong_source", "cnp_sent", "cnp_received", "cm_unexpected", "cm_backlog_full"});

// Changed only under the wire's lock.
class Counters {
 public:
  void add(Counter counter, uint64_t amount = 1) {
    auto& value = values_[static_cast<size_t>(counter)];
    value.store(value.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
  }
  uint64_t of(Counter counter) const { return values_[static_cast<size_t>(counter)]; }

 private:
  std::array<std::atomic<uint64_t>, kCounterNames.size()> values_{};
};

}  // namespace uroce::net
