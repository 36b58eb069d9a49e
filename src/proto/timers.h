// The specification's codes for times and sizes.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>

namespace uroce::proto {

inline constexpr uint8_t kRetryForever = 7;  // Of rnr_retry.

// Code 0 means no timeout.
constexpr std::chrono::nanoseconds ack_timeout(uint8_t code) { return std::chrono::nanoseconds{int64_t{4096} << code}; }

// 10, 20, 30, 40, 60, 80, 120 µs and so on; code 0 stands for 32.
constexpr std::chrono::microseconds rnr_delay(uint8_t code) {
  const int step = code == 0 ? 32 : code;
  return std::chrono::microseconds{step == 1 ? 10 : (step % 2 == 0 ? 10 : 15) << (step / 2)};
}
static_assert(rnr_delay(3).count() == 30 && rnr_delay(12).count() == 640 && rnr_delay(31).count() == 491'520 &&
              rnr_delay(0).count() == 655'360);

constexpr uint32_t mtu_bytes(unsigned code) { return 128U << code; }
constexpr uint32_t packets_for(uint32_t bytes, unsigned mtu_code) {
  return bytes == 0 ? 1 : ((bytes - 1) >> (7 + mtu_code)) + 1;
}

}  // namespace uroce::proto
