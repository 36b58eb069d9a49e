#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace uroce::mem {

// A stretch of this process's memory. A null one reads as zeros and swallows what is written.
struct Piece {
  std::byte* data;
  size_t size;
};

// The local side of a message, consumed from the front.
class LocalBytes {
 public:
  explicit LocalBytes(const Piece* pieces) : next_(pieces) {}

  // Up to `wanted` bytes. The caller knows how many there are in all.
  Piece take(size_t wanted) {
    // Field by field: a wide load of what was just stored in halves would stall.
    for (; size_ == 0; ++next_) data_ = next_->data, size_ = next_->size;
    const Piece piece{data_, std::min(wanted, size_)};
    if (data_ != nullptr) data_ += piece.size;
    size_ -= piece.size;
    return piece;
  }

  void skip(size_t size) {
    while (size > 0) size -= take(size).size;
  }

  void copy_out(std::byte* to, size_t size) {
    for (Piece piece{}; size > 0; to += piece.size, size -= piece.size) {
      piece = take(size);
      piece.data != nullptr ? std::memcpy(to, piece.data, piece.size) : std::memset(to, 0, piece.size);
    }
  }

  void copy_in(const std::byte* from, size_t size) {
    for (Piece piece{}; size > 0; from += piece.size, size -= piece.size) {
      piece = take(size);
      if (piece.data != nullptr) std::memcpy(piece.data, from, piece.size);
    }
  }

  void put(uint64_t value) { copy_in(reinterpret_cast<const std::byte*>(&value), sizeof value); }

 private:
  const Piece* next_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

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

}  // namespace uroce::mem
