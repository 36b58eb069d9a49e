#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "mem/copy.h"

namespace uroce::mem {

// A stretch of this process's memory. A null one reads as zeros and swallows what is written.
struct Piece {
  std::byte* data;
  size_t size;
};

// In a list of pieces, but never first: the list goes on elsewhere.
inline constexpr size_t kLinkSize = SIZE_MAX;
inline Piece link_to(Piece* others) { return {reinterpret_cast<std::byte*>(others), kLinkSize}; }

// The local side of a message, consumed from the front.
class LocalBytes {
 public:
  // Registered memory may have been protected or unmapped since. Our own cannot have been.
  enum class Kind : uint8_t { kOurs, kRegistered };
  // There is at least one piece.
  explicit LocalBytes(const Piece* pieces, Kind kind = Kind::kOurs)
      : next_(pieces + 1), data_(pieces->data), size_(pieces->size), kind_(kind) {}

  // Up to `wanted` bytes. The caller knows how many there are in all.
  Piece take(size_t wanted) {
    // Field by field: a wide load of what was just stored in halves would stall.
    for (; size_ == 0; ++next_) [[unlikely]] {
        if (next_->size == kLinkSize) next_ = reinterpret_cast<const Piece*>(next_->data);
        data_ = next_->data, size_ = next_->size;
      }
    const Piece piece{data_, std::min(wanted, size_)};
    if (data_ != nullptr) data_ += piece.size;
    size_ -= piece.size;
    return piece;
  }

  void skip(size_t size) {
    while (size > 0) size -= take(size).size;
  }

  // These two are for a buffer of ours. See is_gone().
  void copy_out(std::byte* to, size_t size) {
    for (Piece piece{}; size > 0; to += piece.size, size -= piece.size) {
      piece = take(size);
      piece.data != nullptr ? copy(to, piece.data, piece.size) : void(std::memset(to, 0, piece.size));
    }
  }
  void copy_in(const std::byte* from, size_t size) {
    for (Piece piece{}; size > 0; from += piece.size, size -= piece.size) {
      piece = take(size);
      if (piece.data != nullptr) copy(piece.data, from, piece.size);
    }
  }
  void put(uint64_t value) { copy_in(reinterpret_cast<const std::byte*>(&value), sizeof value); }

  // Whether a copy has failed because this side's memory is no longer mapped.
  bool is_gone() const { return gone_; }
  void note_gone() { gone_ = true; }

 private:
  void copy(std::byte* to, const std::byte* from, size_t size) {
    if (kind_ == Kind::kOurs) return copy_tail_last(to, from, size);
    if (copy_pinned(to, from, size) != Copied::kAll) [[unlikely]]
      gone_ = true;
  }

  const Piece* next_;
  std::byte* data_;
  size_t size_;
  Kind kind_;
  bool gone_ = false;
};

}  // namespace uroce::mem
