// --strict: notices when the memory of a pinned region goes away, and tells when its key is then used. A card would go
// on moving the old pages' bytes.
#pragma once

#include <unordered_map>

#include "engine/key_table.h"
#include "inspect/hooks/memory_loss.h"
#include "inspect/hooks/range_index.h"

namespace uroce::inspect {

class Registrations : Immovable {
 public:
  Registrations(const engine::Process& self, engine::KeyTable& keys) : self_(self), keys_(keys) {}

  // These need the audit's lock.

  // `is_shared` if other processes may map its pages.
  void add(uint32_t key, mem::Range range, bool is_shared, const void* registered_from);
  // Once nobody uses the key any more.
  void remove(uint32_t key);
  bool has_stale() const { return stale_count_ != 0; }
  // `key` is a region's. True if those bytes are stale. The key then leads to the old pages, if they could be kept.
  bool check_use(uint32_t key, mem::Range range, const void* posted_from, const std::function<std::string()>& request);
  // Lets peers use the key unannounced, unless its region is stale.
  void clear_for_peers(uint32_t region, const shm::Clearance& clearance);
  void check_fork();

  // These may run inside the program's allocator, so they neither allocate nor wait for a thread that does.

  // Gives what after_loss needs, or 0 if that need not be called.
  uint64_t before_loss(const MemoryLoss& loss) noexcept;
  // `loss.range` is now what was really given up, which may be nothing.
  void after_loss(uint64_t serial, mem::Range expected, const MemoryLoss& loss) noexcept;

 private:
  // A copy of a region's bytes. Its mapping bypasses the C library, where a registration cache may be listening.
  class OldPages : Immovable {
   public:
    ~OldPages() { drop(); }
    void keep(mem::Range range) noexcept;
    void drop() noexcept;
    uint64_t address() const { return address_; }

   private:
    uint64_t address_ = 0;
    uint64_t size_ = 0;
  };
  struct Region {
    mem::Range range;
    uint64_t serial;
    bool is_shared;
    const void* registered_from;
    RangeIndex<Region*>::Place place{};

    MemoryLoss loss{};                       // Its range is empty until the region is stale.
    std::optional<mem::Area> shared_area{};  // What was mapped at its start, if that was a file's.
    OldPages old_pages{};
    bool is_reported = false;
    mem::Range freed{};  // Pages of it that the program has given back to the allocator, which may unmap them later.
  };

  void make_stale(Region& region, const MemoryLoss& loss) noexcept UROCE_REQUIRES(lock_);
  void look_at_freed(const MemoryLoss& loss) noexcept UROCE_REQUIRES(lock_);
  bool is_mapped_as_before(const Region& region) const;

  const engine::Process& self_;
  engine::KeyTable& keys_;
  std::unordered_map<uint32_t, Region> regions_;
  std::atomic<size_t> stale_count_ = 0;

  Spinlock lock_;  // Also for what a region says of its loss.
  RangeIndex<Region*> index_ UROCE_GUARDED_BY(lock_);
  uint64_t serial_ UROCE_GUARDED_BY(lock_) = 0;
  std::array<Region*, 16> freed_ UROCE_GUARDED_BY(lock_){};  // The latest.
  size_t frees_ UROCE_GUARDED_BY(lock_) = 0;
};

}  // namespace uroce::inspect
