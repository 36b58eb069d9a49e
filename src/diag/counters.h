#pragma once

#include <array>
#include <atomic>
#include <string_view>

#include "base/system.h"

namespace uroce::diag {

enum class Counter : uint8_t {
  // Of a QP. A send touches only the first four.
  kMessagesSent,
  kBytesSent,
  kBytesFetched,
  kFurtherPacketsOfMessages,
  kMessagesReceived,
  kBytesReceived,
  kBytesServed,
  kPacketsOfMessagesReceived,
  kNotReady,
  kResent,
  // Of a process's wire.
  kSent,
  kReceived,
  kMalformed,
  kBadIcrc,
  kNoQp,
  kWrongSource,
  kCnpSent,
  kCnpReceived,
  kCmUnexpected,
  kCmBacklogFull,
};

// Their keys in a report (those with none serve only sysfs), and from kResent on, their files under a port's
// hw_counters.
inline constexpr auto kCounterNames = std::to_array<std::string_view>({"messages_sent",     "bytes_sent",
                                                                       "bytes_fetched",     "",
                                                                       "messages_received", "bytes_received",
                                                                       "bytes_served",      "",
                                                                       "rnr_waits",         "packets_retransmitted",
                                                                       "packets_sent",      "packets_received",
                                                                       "dropped_malformed", "dropped_bad_icrc",
                                                                       "dropped_no_qp",     "dropped_wrong_source",
                                                                       "cnp_sent",          "cnp_received",
                                                                       "cm_unexpected",     "cm_backlog_full"});

// Each counter has one writer at a time, unless all use add_shared, and any number of readers.
class alignas(kCacheLine) Counters {
 public:
  void set(Counter counter, uint64_t value) {
    values_[static_cast<size_t>(counter)].store(value, std::memory_order_relaxed);
  }
  void add(Counter counter, uint64_t amount = 1) { set(counter, of(counter) + amount); }
  void add_shared(Counter counter, uint64_t amount = 1) {
    values_[static_cast<size_t>(counter)].fetch_add(amount, std::memory_order_relaxed);
  }
  uint64_t of(Counter counter) const { return values_[static_cast<size_t>(counter)].load(std::memory_order_relaxed); }

  void add(const Counters& other) {
    for (size_t index = 0; index < values_.size(); ++index) add(static_cast<Counter>(index), other.values_[index]);
  }
  void clear() {
    for (auto& value : values_) value = 0;
  }

 private:
  std::array<std::atomic<uint64_t>, kCounterNames.size()> values_{};
};

}  // namespace uroce::diag
