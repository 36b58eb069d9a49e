#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "mem/areas.h"

namespace uroce::mem {

// A page sits in the arena at its own address, so that peers need one mapping per gibibyte, not one per region.
// Memory mapped over a region that is still registered needs that address a second time: it takes the next layer.
inline constexpr uint64_t kLayerBytes = uint64_t{1} << 48;
inline constexpr uint64_t kLayers = 16;

// Bytes of a region that peers can map.
struct Span {
  Range range;
  uint64_t layer_base;  // Added to an address, it gives the offset in the arena, or in the file's listed part.
  uint64_t file = 0;    // The serial of a ListedFile, or 0 for the arena.
};

// A part of a file that the program has mapped shared, and that peers may therefore map too.
struct ListedFile {
  std::atomic<uint64_t> serial;  // 0 while the entry is free. It leaves the entry's index when divided by their number.
  int descriptor;                // In the owner.
  FileId id;
  Range offsets;
};
inline constexpr size_t kListedFiles = 64;
using FileTable = std::array<ListedFile, kListedFiles>;

}  // namespace uroce::mem
