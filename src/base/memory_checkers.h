// AddressSanitizer, MemorySanitizer and valgrind, if the program runs under one. None of them sees what a device does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace uroce::checkers {

bool is_any_present() noexcept;

// Those of the bytes that are valid count as initialised from now on.
[[gnu::noinline]] void mark_defined(const void* bytes, size_t size) noexcept;
bool is_all_undefined(const void* bytes, size_t size) noexcept;

// The address of the first byte that the program does not own.
std::optional<uint64_t> first_invalid(const void* bytes, size_t size) noexcept;
// Has the checker say what it knows of that byte, and fail the run in its own way. AddressSanitizer does not return.
void report_invalid(uint64_t address, bool is_write) noexcept;

}  // namespace uroce::checkers
