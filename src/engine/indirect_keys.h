// Following an indirect key to the keys that it is laid out over. Any process may, as it may check any key.
#pragma once

#include <functional>

#include "engine/keys.h"

namespace uroce::engine {

// Checks `use`, and gives `visit` each stretch of its first `length` bytes, in order, as the use of a key that is not
// indirect. If the key itself is not indirect, the result is key_refusal's.
[[gnu::noinline]] Status for_each_part(const Process& process, KeyUse use, uint64_t length,
                                       const std::function<Status(const KeyUse&)>& visit) noexcept;

}  // namespace uroce::engine
