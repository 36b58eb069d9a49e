// Copying to and from registered memory that is mapped in this process.
#pragma once

#include <atomic>
#include <cstring>

#include "base/threads.h"
#include "mem/fault_guard.h"

namespace uroce::mem {

enum class Copied : uint8_t { kAll, kSourceGone, kDestinationGone };

inline constexpr size_t kTailBytes = 8;

// Up to here, a loop beats a call.
inline constexpr size_t kLongestByWords = 64;

// Programs poll the last byte or word of a WRITE, so it is stored last, once, and whole. `move` copies one integer, of
// the type of its last argument, and returns false to give up.
template <class Move>
bool copy_by_words(std::byte* to, const std::byte* from, size_t size, Move move) {
  const auto next = [&](auto word) {
    to += sizeof word, from += sizeof word;
    return move(to - sizeof word, from - sizeof word, word);
  };
  if (size % sizeof(uint64_t) != 0) [[unlikely]] {
    if (((size & 1) != 0 && !next(uint8_t{})) || ((size & 2) != 0 && !next(uint16_t{})) ||
        ((size & 4) != 0 && !next(uint32_t{})))
      return false;
  }
  for (size_t words = size / sizeof(uint64_t); words > 0; --words) {
    if (!next(uint64_t{})) return false;
  }
  return true;
}

inline bool suits_words(const std::byte* to, const std::byte* from, size_t size) {
  return size <= kLongestByWords && address_of(to) - address_of(from) >= size;
}

[[gnu::noinline]] void copy_long_tail_last(std::byte* to, const std::byte* from, size_t size) noexcept;

inline void copy_tail_last(std::byte* to, const std::byte* from, size_t size) {
  if (!suits_words(to, from, size)) return copy_long_tail_last(to, from, size);
  fence_if_weakly_ordered();
  copy_by_words(to, from, size, [](std::byte* destination, const std::byte* source, auto word) {
    std::memcpy(&word, source, sizeof word);
    std::atomic_thread_fence(std::memory_order_release);
    std::memcpy(destination, &word, sizeof word);
    return true;
  });
}

inline Range range_of(const std::byte* bytes, size_t size) { return {address_of(bytes), address_of(bytes) + size}; }

// False if the CPU may not.
inline bool try_copy(std::byte* to, const std::byte* from, size_t size) noexcept {
#ifdef __x86_64__
  if (suits_words(to, from, size)) {
    allow_faults();
    return copy_by_words(to, from, size, [](auto... arguments) { return try_move(arguments...); });
  }
#endif
  return guarded(range_of(to, size), range_of(from, size), [=] { copy_long_tail_last(to, from, size); });
}

// This process's /proc/self/mem, which reaches pages whatever their protection. -1 while there is none.
void set_own_memory_file(int fd) noexcept;
[[gnu::cold, gnu::noinline]] Copied force_copy(std::byte* to, const std::byte* from, size_t size) noexcept;

// As a card would copy pages that it has pinned.
inline Copied copy_pinned(std::byte* to, const std::byte* from, size_t size) noexcept {
  return try_copy(to, from, size) ? Copied::kAll : force_copy(to, from, size);
}

// Pages in a range as a device would on demand. False if it is unmapped or lacks the right.
[[gnu::noinline]] bool fault_in(Range range, bool for_writing);
// Whether that takes one system call. Else it takes one for each page.
bool can_populate() noexcept;

}  // namespace uroce::mem
