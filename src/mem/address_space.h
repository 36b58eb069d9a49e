// Reaches the registered memory of one process, this one included. Each stretch of a region has a back end: it is our
// own, it is in a file that we can map, or only the kernel can reach it.
#pragma once

#include <sys/types.h>

#include <array>
#include <span>

#include "mem/file_views.h"
#include "mem/kernel_copy.h"
#include "shm/sealed.h"

namespace uroce::mem {

// Bytes that have one back end, at their owner's addresses.
struct Stretch {
  Range range;
  bool is_mapped;
  uint64_t shift;  // If so, added to an address it gives ours.
};

// One user's handle on the memory of a region.
struct Region {
  std::span<const shm::Sealed<Span>> spans;
  Paging paging;
  Stretch last_used{};
};

class AddressSpace : Immovable {
 public:
  struct Owner {
    bool is_us;
    pid_t thread;  // See KernelCopy, also for the next two.
    uint64_t canary;
    Fd memory_file;
    Fd arena;  // May be absent.
  };
  explicit AddressSpace(Owner owner);

  FileViews& files() { return files_; }
  KernelCopy& kernel() { return kernel_; }
  bool is_arena_view(uint64_t address);

  const Stretch& stretch_at(Region& region, uint64_t address) {
    if (!region.last_used.range.contains(address)) [[unlikely]]
      region.last_used = find_stretch(region, address);
    return region.last_used;
  }

  // False if the memory at either end is gone; `local` tells which.
  template <Direction kDirection>
  [[nodiscard]] bool copy(Region& region, uint64_t address, uint64_t size, LocalBytes& local) {
    const uint64_t done = size == 0 ? 0 : copy_some<kDirection>(region, address, size, local);
    return done == size || (done != 0 && copy_rest<kDirection>(region, address + done, size - done, local));
  }

 private:
  static constexpr uint64_t kArenaViewBytes = uint64_t{1} << 30;

  // As far as one piece and one stretch go. 0 if it fails.
  template <Direction kDirection>
  uint64_t copy_some(Region& region, uint64_t address, uint64_t size, LocalBytes& local) {
    const Stretch& stretch = stretch_at(region, address);
    const Piece piece = local.take(std::min(size, stretch.range.end - address));
    std::byte* mapped = pointer_to(address + stretch.shift);
    const bool done = stretch.is_mapped && piece.data != nullptr &&
                      (kDirection == Direction::kToOwner ? try_copy(mapped, piece.data, piece.size)
                                                         : try_copy(piece.data, mapped, piece.size));
    return done || copy_slowly(kDirection, region, address, piece, local) ? piece.size : 0;
  }
  template <Direction kDirection>
  [[gnu::noinline]] bool copy_rest(Region& region, uint64_t address, uint64_t size, LocalBytes& local) {
    for (uint64_t done = 1; size > 0 && done != 0; address += done, size -= done)
      done = copy_some<kDirection>(region, address, size, local);
    return size == 0;
  }

  [[gnu::noinline]] Stretch find_stretch(const Region& region, uint64_t address);
  Stretch map_span(const Span& span, uint64_t address);
  std::byte* arena_view(uint64_t number);
  [[gnu::noinline]] bool copy_slowly(Direction direction, Region& region, uint64_t address, Piece piece,
                                     LocalBytes& local);
  Copied copy_piece(Direction direction, Region& region, uint64_t address, Piece piece);

  bool is_ours_;
  KernelCopy kernel_;
  Fd arena_;
  FileViews files_;
  Spinlock lock_;
  std::vector<std::pair<uint64_t, Mapping>> arena_views_ UROCE_GUARDED_BY(lock_);
};

}  // namespace uroce::mem
