// Memory that we allocate for the program. It is in a file of its own, so that peers can map it once it is registered.
#pragma once

#include "base/system.h"

namespace uroce::mem {

// Making and destroying one needs the control lock.
class ShareableBuffer : Immovable {
 public:
  // Each file costs the program a descriptor. Past a few, or if none can be had, the memory is private.
  explicit ShareableBuffer(size_t size);
  ~ShareableBuffer();

  std::byte* data() const { return mapping_.data(); }
  size_t size() const { return mapping_.size(); }

  // In the child of a fork, whose stores must not reach its parent.
  static void make_all_private() noexcept;

 private:
  Fd file_;
  Mapping mapping_;
};

}  // namespace uroce::mem
