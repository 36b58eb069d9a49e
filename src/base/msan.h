// MemorySanitizer's runtime, whose functions are null unless the program brings it.
#pragma once

#include <cstddef>
#include <cstdint>

#define UROCE_IF_PRESENT extern "C" [[gnu::weak, gnu::visibility("default")]]
// NOLINTBEGIN(bugprone-reserved-identifier)
UROCE_IF_PRESENT void __msan_unpoison(const volatile void* bytes, size_t size);
UROCE_IF_PRESENT intptr_t __msan_test_shadow(const volatile void* bytes, size_t size);
// NOLINTEND(bugprone-reserved-identifier)

namespace uroce {

// For each place where a call leaves a result, since MemorySanitizer does not see our stores.
template <class T>
void note_result(T* place, size_t size = sizeof(T)) noexcept {  // NOLINT(bugprone-sizeof-expression)
  if (__msan_unpoison != nullptr && place != nullptr) __msan_unpoison(place, size);
}

}  // namespace uroce
