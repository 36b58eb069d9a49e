// Tells a record from garbage. It is quick, and no defence against a forger.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace uroce {

class Checksum {
 public:
  constexpr explicit Checksum(uint64_t seed = 0) : sum_(seed + kOdd) {}

  constexpr Checksum& add(uint64_t word) {
    sum_ = (std::rotl(sum_, 23) ^ word) * kOdd;
    return *this;
  }
  // T must have no padding.
  template <class T>
  constexpr Checksum& add_all(const T& record) {
    for (const uint64_t word : std::bit_cast<std::array<uint64_t, sizeof(T) / sizeof(uint64_t)>>(record)) add(word);
    return *this;
  }

  constexpr uint64_t wide() const { return sum_; }
  constexpr uint32_t narrow() const { return static_cast<uint32_t>(sum_ ^ sum_ >> 32); }

 private:
  static constexpr uint64_t kOdd = 0x9e37'79b9'7f4a'7c15;
  uint64_t sum_;
};

}  // namespace uroce
