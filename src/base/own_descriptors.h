// Which descriptors are uroce's. Programs close all that they do not know, and then use the numbers again.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

namespace uroce {

// Takes no lock, since close() may be called from a signal handler.
class OwnDescriptors {
 public:
  static void add(int fd) {
    if (is_listable(fd)) words_[fd / 64].fetch_or(uint64_t{1} << fd % 64);
  }
  static void remove(int fd) {
    if (is_listable(fd)) words_[fd / 64].fetch_and(~(uint64_t{1} << fd % 64));
  }
  static void clear() {
    for (auto& word : words_) word = 0;
  }

  static std::optional<unsigned> first_within(unsigned first, unsigned last) {
    for (unsigned fd = first; fd <= last && fd < kListable; fd += 64 - fd % 64) {
      const uint64_t from_here = words_[fd / 64] >> fd % 64;
      if (from_here != 0 && fd + std::countr_zero(from_here) <= last) return fd + std::countr_zero(from_here);
    }
    return std::nullopt;
  }

 private:
  static constexpr unsigned kListable = 1 << 16;
  static bool is_listable(int fd) { return static_cast<unsigned>(fd) < kListable; }

  static inline constinit std::array<std::atomic<uint64_t>, kListable / 64> words_{};
};

}  // namespace uroce
