// Lets assembly code say where to go on if it faults, at no cost when it does not. mem/fault_guard.cpp reads the table.
#pragma once

#include <cstdint>

namespace uroce {

// Each address is relative to its own field.
struct FaultFixup {
  int32_t begin;
  int32_t end;
  int32_t resume;
};

#define UROCE_FAULT_FIXUP(begin, end, resume)                                                       \
  ".pushsection uroce_fault_fixups, \"a?\"\n .balign 4\n .long " begin " - ., " end " - ., " resume \
  " - .\n .popsection\n"

}  // namespace uroce
