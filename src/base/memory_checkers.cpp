#include "base/memory_checkers.h"

#include <algorithm>

#include "base/msan.h"
#include "base/system.h"

#ifdef UROCE_VALGRIND
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(bytes, size)
#define VALGRIND_CHECK_MEM_IS_ADDRESSABLE(bytes, size) \
  uint64_t { 0 }
#define VALGRIND_GET_VBITS(bytes, bits, size) (static_cast<void>(bytes), static_cast<void>(bits), 0)
#define VALGRIND_DISABLE_ERROR_REPORTING
#define VALGRIND_ENABLE_ERROR_REPORTING
#endif

// NOLINTBEGIN(bugprone-reserved-identifier)
UROCE_IF_PRESENT void* __asan_region_is_poisoned(void* begin, size_t size);
UROCE_IF_PRESENT void __asan_report_error(void* pc, void* bp, void* sp, void* address, int is_write, size_t size);
// NOLINTEND(bugprone-reserved-identifier)

namespace uroce::checkers {
namespace {

// In a sanitized build of uroce the runtime is our own, and the tests are to take the paths of a plain run.
bool has_address_sanitizer() {
#ifdef UROCE_SANITIZE_address
  return false;
#else
  return __asan_region_is_poisoned != nullptr;
#endif
}

bool is_undefined(const std::byte& byte) {
  if (__msan_test_shadow != nullptr) return __msan_test_shadow(&byte, 1) == 0;
  uint8_t undefined_bits = 0;
  return VALGRIND_GET_VBITS(&byte, &undefined_bits, 1) == 1 && undefined_bits == UINT8_MAX;
}

}  // namespace

// Of valgrind's tools, only memcheck answers this request.
bool is_any_present() noexcept {
  const std::byte byte{};
  uint8_t bits = 0;
  return has_address_sanitizer() || __msan_unpoison != nullptr || VALGRIND_GET_VBITS(&byte, &bits, 1) == 1;
}

void mark_defined(const void* bytes, size_t size) noexcept {
  if (__msan_unpoison != nullptr) __msan_unpoison(bytes, size);
  VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(bytes, size);
}

bool is_all_undefined(const void* bytes, size_t size) noexcept {
  const auto* first = static_cast<const std::byte*>(bytes);
  return size != 0 && std::all_of(first, first + size, is_undefined);
}

std::optional<uint64_t> first_invalid(const void* bytes, size_t size) noexcept {
  VALGRIND_DISABLE_ERROR_REPORTING;
  const uint64_t found = has_address_sanitizer() ? address_of(__asan_region_is_poisoned(const_cast<void*>(bytes), size))
                                                 : VALGRIND_CHECK_MEM_IS_ADDRESSABLE(bytes, size);
  VALGRIND_ENABLE_ERROR_REPORTING;
  return found != 0 ? std::optional{found} : std::nullopt;
}

void report_invalid(uint64_t address, bool is_write) noexcept {
  static_cast<void>(VALGRIND_CHECK_MEM_IS_ADDRESSABLE(address, 1));
  void* frame = __builtin_frame_address(0);
  if (has_address_sanitizer())
    __asan_report_error(__builtin_return_address(0), frame, frame, pointer_to(address), is_write ? 1 : 0, 1);
}

}  // namespace uroce::checkers
