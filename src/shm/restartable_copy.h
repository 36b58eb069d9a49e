// A copy that another process can forbid. It runs as a restartable sequence: if the kernel takes the thread off its
// core half way, as for a stop, the thread goes back and looks at its permission again.
#pragma once

#include "shm/layout.h"

namespace uroce::shm {

// Whether this process's threads can. Without that, it is given no CopyRing.
bool has_restartable_copy() noexcept;

enum class RingCopy : uint8_t { kRevoked, kMade, kFaulted };

// Copies, the tail last, and then stores `served`. The tail is untouched if the ring's control word is not `control`,
// or the copy faults. `size` is not 0.
RingCopy copy_while_open(CopyRing& ring, uint64_t control, std::byte* to, const std::byte* from, size_t size,
                         uint32_t served) noexcept;

}  // namespace uroce::shm
