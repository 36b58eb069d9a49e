#pragma once

#include <cstdint>

#include "memory/areas.h"

namespace uroce::memory {

// A page sits in the arena at its own address, so that peers need one mapping per gibibyte, not one per region.
// Memory mapped over a region that is still registered needs that address a second time: it takes the next layer.
inline constexpr uint64_t kLayerBytes = uint64_t{1} << 48;
inline constexpr uint64_t kLayers = 16;

// Pages of a region that peers reach through the arena.
struct Span {
  Range range;
  uint64_t layer_base;
};

}  // namespace uroce::memory
