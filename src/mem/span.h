#pragma once

#include <cstdint>

#include "mem/areas.h"

namespace uroce::mem {

// A page sits in the arena at its own address, so that peers need one mapping per gibibyte, not one per region.
// Memory mapped over a region that is still registered needs that address a second time: it takes the next layer.
inline constexpr uint64_t kLayerBytes = uint64_t{1} << 48;
inline constexpr uint64_t kLayers = 16;

// A part of a file that the program has mapped shared, and that peers may therefore map too.
struct ListedFile {
  uint32_t serial;  // Never 0. No two that are listed at one time leave the same remainder by kListedFiles.
  int descriptor;   // In the owner.
  FileId id;
  Range offsets;
};
inline constexpr size_t kListedFiles = 64;

// Bytes of a region that peers can map.
struct Span {
  Range range;
  uint64_t layer_base;  // Added to an address, it gives the offset in the arena, or in the file's listed part.
  ListedFile file{};    // All zeros for the arena.
};

}  // namespace uroce::mem
