// This process's memory map.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/system.h"

namespace uroce::mem {

struct Range {
  uint64_t begin;
  uint64_t end;
  constexpr uint64_t size() const { return end - begin; }
  constexpr bool empty() const { return begin >= end; }
  constexpr bool contains(uint64_t address) const { return begin <= address && address < end; }
  constexpr Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  bool operator==(const Range&) const = default;
};
inline constexpr Range kEverywhere{0, UINT64_MAX};

struct FileId {
  dev_t device;
  ino_t inode;  // 0 for anonymous memory and SysV segments.
  bool operator==(const FileId&) const = default;
};

struct Area {
  Range range;
  int protection;
  bool shared;
  bool special;  // Named by the kernel, as the stack and the vDSO are. The heap is not special.
  FileId file;
  uint64_t file_offset;

  Range offsets() const { return {file_offset, file_offset + range.size()}; }
  Area within(Range wanted) const {
    Area part = *this;
    part.range = range.within(wanted);
    part.file_offset += part.range.begin - range.begin;
    return part;
  }
  bool operator==(const Area&) const = default;
};

// Allocates nothing, so it is safe inside an allocator and in the child of a fork.
class AreaReader {
 public:
  // Linux 6.11 answers for one address. Before that, the text of the whole map has to be read up to it.
  enum class Method : uint8_t { kQuery, kText };
  explicit AreaReader(Method method = Method::kQuery) noexcept;

  bool readable() const { return static_cast<bool>(maps_); }

  // The first area that ends past `address`. Addresses must not decrease from call to call.
  std::optional<Area> at_or_after(uint64_t address) noexcept;

  // Visits the part of each area that lies in `wanted`. `visit` may change that part.
  template <class Callback>
  void for_each(Range wanted, Callback visit) {
    while (!wanted.empty()) {
      const auto area = at_or_after(wanted.begin);
      if (!area || area->range.begin >= wanted.end) return;
      visit(area->within(wanted));
      wanted.begin = area->range.end;
    }
  }

 private:
  std::optional<Area> query(uint64_t address) noexcept;
  std::optional<Area> read_line() noexcept;

  Fd maps_;
  Method method_;
  std::optional<Area> last_line_;
  std::array<char, 2048> text_;
  size_t text_begin_ = 0;
  size_t text_end_ = 0;
};

// Each one whole, in order. Throws if the map cannot be read.
using Areas = std::vector<Area>;
Areas areas_touching(Range range);
// The same, but quick on every kernel: private pages may come as one special area.
Areas areas_to_pin(Range range, bool writable);

}  // namespace uroce::mem
