#pragma once

#include <array>
#include <cstring>
#include <string_view>

namespace uroce::diag {

// Text in memory that processes share. What does not fit is cut off.
template <size_t kCapacity>
struct StoredText {
  std::array<char, kCapacity> bytes;

  void assign(std::string_view text) { bytes[text.copy(bytes.data(), kCapacity - 1)] = '\0'; }
  std::string_view view() const { return {bytes.data(), strnlen(bytes.data(), kCapacity)}; }
};

}  // namespace uroce::diag
