// Allocates queues inside the segment. Its records are private, so no peer can harm them.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "engine/layout.h"

namespace uroce::engine {

class Heap : Immovable {
 public:
  struct Release {
    Heap* heap;
    uint64_t size;
    void operator()(std::byte* data) const { heap->release(data, size); }
  };
  using Block = std::unique_ptr<std::byte, Release>;

  explicit Heap(SharedMemory& shared);

  // Zeroed, and aligned to a cache line.
  Block allocate(uint64_t size);

 private:
  using Gaps = std::map<uint64_t, uint64_t>;  // Offset to size.

  void release(std::byte* data, uint64_t size);
  void add_gap(uint64_t offset, uint64_t size);
  void remove_gap(Gaps::iterator gap);

  SharedMemory& shared_;
  Gaps gaps_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;
};

}  // namespace uroce::engine
