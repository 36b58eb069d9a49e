#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

namespace uroce::fuzz {

// Taken from the front. Past its end it gives zeros, and no bytes.
class Input {
 public:
  Input(const uint8_t* data, size_t size) : left_(std::as_bytes(std::span{data, size})) {}

  bool empty() const { return left_.empty(); }
  std::span<const std::byte> bytes(size_t most) {
    const auto taken = left_.first(std::min(most, left_.size()));
    left_ = left_.subspan(taken.size());
    return taken;
  }
  uint8_t byte() { return empty() ? 0 : static_cast<uint8_t>(bytes(1).front()); }
  std::string_view text() const { return {reinterpret_cast<const char*>(left_.data()), left_.size()}; }

 private:
  std::span<const std::byte> left_;
};

void run(Input input);

}  // namespace uroce::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers,readability-identifier-naming): each fuzzer is one file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  uroce::fuzz::run({data, size});
  return 0;
}
