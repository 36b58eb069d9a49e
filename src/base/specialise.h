#pragma once

namespace uroce {

// Calls `code` with `value`. Inside a flattened function, the compiler thereby makes a copy of the code for each
// likely value, in which that is a constant. This is how a fast path is had without writing anything twice.
template <auto kLikely, auto... kOthers, class Value, class Code>
auto specialised(Value value, Code code) {
  if (value == kLikely) return code(static_cast<Value>(kLikely));
  if constexpr (sizeof...(kOthers) != 0) {
    return specialised<kOthers...>(value, code);
  } else {
    return code(value);
  }
}

}  // namespace uroce
