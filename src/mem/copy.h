// Copying to and from registered memory that is mapped in this process.
#pragma once

#include <atomic>
#include <cstring>

#include "mem/fault_guard.h"

namespace uroce::mem {

enum class Copied : uint8_t { kAll, kSourceGone, kDestinationGone };

inline constexpr size_t kTailBytes = 8;

// Programs poll the last byte or word of a WRITE, so it is stored last, once, and whole.
inline void copy_tail_last(std::byte* to, const std::byte* from, size_t size) {
  const auto finish = [&]<size_t kTail>() {
    if (size > kTail) std::memmove(to, from, size - kTail);
    std::atomic_thread_fence(std::memory_order_release);
    std::memmove(to + size - kTail, from + size - kTail, kTail);
  };
  if (size >= kTailBytes) return finish.operator()<kTailBytes>();
  if (size >= 4) return finish.operator()<4>();
  if (size >= 2) return finish.operator()<2>();
  finish.operator()<1>();
}

inline Range range_of(const std::byte* bytes, size_t size) { return {address_of(bytes), address_of(bytes) + size}; }

// False if the CPU may not.
inline bool try_copy(std::byte* to, const std::byte* from, size_t size) noexcept {
  return guarded(range_of(to, size), range_of(from, size), [=] { copy_tail_last(to, from, size); });
}

// This process's /proc/self/mem, which reaches pages whatever their protection. -1 while there is none.
void set_own_memory_file(int fd) noexcept;
[[gnu::cold]] Copied force_copy(std::byte* to, const std::byte* from, size_t size) noexcept;

// As a card would copy pages that it has pinned.
inline Copied copy_pinned(std::byte* to, const std::byte* from, size_t size) noexcept {
  return try_copy(to, from, size) ? Copied::kAll : force_copy(to, from, size);
}

// Pages in a range as a device would on demand. False if it is unmapped or lacks the right.
bool fault_in(Range range, bool for_writing);

}  // namespace uroce::mem
