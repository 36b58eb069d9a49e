// Allocates inside this process's shared memory. Its records are private, so no peer can harm them.
#pragma once

#include <map>
#include <set>

#include "shm/shared_memory.h"

namespace uroce::shm {

class Heap : Immovable {
 public:
  class Block {
   public:
    Block() = default;
    Block(Block&& other) noexcept { *this = std::move(other); }
    Block& operator=(Block&& other) noexcept {
      std::swap(heap_, other.heap_);
      std::swap(data_, other.data_);
      std::swap(offset_, other.offset_);
      std::swap(lines_, other.lines_);
      return *this;
    }
    ~Block() {
      if (heap_ != nullptr) heap_->release(static_cast<uint32_t>(offset_), lines_);
    }

    Offset offset() const { return offset_; }
    template <class T = std::byte>
    T* as() const {
      return reinterpret_cast<T*>(data_);
    }

   private:
    friend class Heap;
    Heap* heap_ = nullptr;
    std::byte* data_ = nullptr;
    Offset offset_ = Offset::kNone;
    uint32_t lines_ = 0;
  };

  // The first `header_bytes` are not the heap's.
  Heap(SharedMemory& memory, uint64_t header_bytes);

  // Zeroed, and aligned to a cache line.
  Block allocate(uint64_t bytes);
  // From now on a block that is released keeps its contents, for the peers that are still reading what we served.
  void keep_contents() { keeps_contents_ = true; }

 private:
  using Gaps = std::map<uint64_t, uint64_t>;  // First line to the number of lines. None crosses the end of a chunk.

  void release(uint64_t first, uint64_t lines);
  void zero(uint64_t first, uint64_t lines, bool partial_pages_too) const;
  void add_chunk_for(uint64_t lines) UROCE_REQUIRES(lock_);
  void add_gap(uint64_t first, uint64_t lines) UROCE_REQUIRES(lock_);
  void remove_gap(Gaps::iterator gap) UROCE_REQUIRES(lock_);

  SharedMemory& memory_;
  bool keeps_contents_ = false;
  Spinlock lock_;
  Gaps gaps_ UROCE_GUARDED_BY(lock_);
  std::set<std::pair<uint64_t, uint64_t>> by_size_ UROCE_GUARDED_BY(lock_);
  uint32_t chunks_in_use_ UROCE_GUARDED_BY(lock_) = 1;  // A bit for each.
};

}  // namespace uroce::shm
