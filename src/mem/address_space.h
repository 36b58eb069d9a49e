// Reaches the registered memory of one process, this one included: by memcpy where shared, else by system call.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <span>

#include "base/spinlock.h"
#include "base/system.h"
#include "mem/file_views.h"
#include "mem/local_bytes.h"
#include "mem/span.h"

namespace uroce::mem {

// Bytes of a region, at its owner's addresses.
struct Place {
  const Span* shared;
  uint32_t span_count;
  uint64_t address;
  uint64_t size;
};

class AddressSpace : Immovable {
 public:
  // `pid` is 0 for a process in another PID namespace. `memory_file` is its /proc/self/mem. Either file may be absent.
  AddressSpace(pid_t pid, Fd arena, Fd memory_file, const FileTable& files);
  ~AddressSpace();

  FileViews& files() { return files_; }
  bool is_window(uint64_t address) const;

  // False if the memory is gone.
  [[nodiscard]] bool write(const Place& place, LocalBytes& source) {
    for (uint64_t address = place.address, end = address + place.size; address < end;) {
      const Piece target = stretch_at(place, address, end - address);
      const Piece piece = source.take(target.size);
      if (target.data != nullptr && piece.data != nullptr) [[likely]] {
        copy_tail_last(target.data, piece.data, piece.size);
      } else if (!write_slowly(target.data, address, piece)) {
        return false;
      }
      address += piece.size;
    }
    return true;
  }

  [[nodiscard]] bool read(const Place& place, LocalBytes& sink) {
    for (uint64_t address = place.address, end = address + place.size; address < end;) {
      const Piece source = stretch_at(place, address, end - address);
      const Piece piece = sink.take(source.size);
      if (piece.data != nullptr && source.data != nullptr) [[likely]] {
        copy_tail_last(piece.data, source.data, piece.size);
      } else if (piece.data != nullptr && !copy_by_kernel(Direction::kFromOwner, address, piece)) {
        return false;
      }
      address += piece.size;
    }
    return true;
  }

  // Null unless all of it is in one piece on the shared tier.
  std::byte* mapped(const Place& place) {
    const Piece piece = stretch_at(place, place.address, place.size);
    return piece.size == place.size ? piece.data : nullptr;
  }

 private:
  enum class Direction : uint8_t { kToOwner, kFromOwner };
  static constexpr uint64_t kWindowBytes = uint64_t{1} << 30;
  static constexpr size_t kWindows = 256;

  struct Window {
    std::atomic<uint64_t> number_plus_one;
    std::byte* data;
  };

  // As many of the bytes as are on one tier. Its data is null on the copied tier.
  Piece stretch_at(const Place& place, uint64_t address, uint64_t size) {
    const Span* span = place.shared;
    const Span* const end = span + place.span_count;
    while (span != end && span->range.end <= address) ++span;  // Nearly always there is just one.
    if (span == end) return {nullptr, size};
    if (address < span->range.begin) return {nullptr, std::min(size, span->range.begin - address)};
    const uint64_t offset = span->layer_base + address;
    size = std::min(size, span->range.end - address);
    if (span->file != 0) [[unlikely]] {
      std::byte* view = files_.find(span->file);
      return {view == nullptr ? nullptr : view + offset, size};
    }
    const uint64_t number = offset / kWindowBytes;
    const Window& guess = windows_[number % kWindows];
    std::byte* window =
        guess.number_plus_one.load(std::memory_order_acquire) == number + 1 ? guess.data : find_window(number);
    size = std::min(size, kWindowBytes - offset % kWindowBytes);
    return {window == nullptr ? nullptr : window + offset % kWindowBytes, size};
  }

  std::byte* find_window(uint64_t number);
  bool write_slowly(std::byte* mapped, uint64_t address, Piece piece);
  bool copy_by_kernel(Direction direction, uint64_t address, Piece piece);

  std::atomic<pid_t> pid_;
  Fd arena_;
  Fd memory_file_;
  FileViews files_;
  Spinlock mapping_;
  std::array<Window, kWindows> windows_{};
};

// Pages in a range as a device would on demand. False if it is unmapped or lacks the right.
bool fault_in(Range range, bool for_writing);

}  // namespace uroce::mem
