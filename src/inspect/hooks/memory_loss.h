// A call by which the program gives up memory.
#pragma once

#include "mem/areas.h"

namespace uroce::inspect {

struct MemoryLoss {
  enum class Kind : uint8_t {
    kUnmapped,
    kReplaced,
    kDiscarded,  // Shared pages outlive that.
    kRemoved,
    kFreed,  // The allocator may keep the pages, or give up others too.
  };
  Kind kind;
  mem::Range range;
  const char* call;
  const void* called_from;
};

}  // namespace uroce::inspect
