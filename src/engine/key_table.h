// The owner's side of the key table: issuing keys, and binding windows.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "base/index_pool.h"
#include "engine/keys.h"
#include "engine/qp_context.h"

namespace uroce::engine {

struct Binding {
  uint32_t window;  // Its key before the bind.
  uint32_t new_key;
  uint32_t region;
  uint32_t access;
  uint64_t iova;
  uint64_t length;
  KeyKind kind;  // What the call that was used can bind.
};

// What a request sets of an indirect key. The rest stays as it was.
struct KeyChange {
  uint32_t key;
  uint32_t access;
  uint32_t repetitions;
  uint16_t part_count;
  bool sets_access;
  bool sets_layout;
};

// After withdrawing a key, the caller waits for its users before the entry or its memory is used again.
class KeyTable : Immovable {
 public:
  KeyTable(shm::Header& header, shm::Heap& heap, bool repeats_top_byte);

  // These need the control lock.
  uint32_t reserve(KeyKind kind, PdId pd);
  void grant(const Mkey& key);
  // For a key that was reserved as indirect. `room` is for so many sealed KeyParts.
  void give_room(uint32_t key, const shm::Heap::Block& room, uint32_t parts, uint32_t access);
  // Withdraws nothing, and gives the number of windows, if any are bound to the region.
  uint32_t withdraw(uint32_t key);
  void release(uint32_t key);
  void unbind_windows_of(QpId qp);

  // For a window, the key of the region that it is bound to. Any other key is given back.
  uint32_t region_of(uint32_t key);
  // Has a region's key lead to other private memory, if it is still in force.
  void redirect(uint32_t key, uint64_t address);

  // A bind is two steps, since peers may still be using what a type 1 window granted before.
  Status begin_bind(const Binding& binding, const QpContext& qp) noexcept;
  Status finish_bind(const Binding& binding, const QpContext& qp) noexcept;
  // The same for an indirect key.
  Status begin_change(const KeyChange& change, const QpContext& qp) noexcept;
  Status finish_change(const KeyChange& change, const shm::KeyPart* parts, const QpContext& qp) noexcept;

 private:
  struct Record {
    Mkey key{};
    shm::Sealed<Mkey>* entry = nullptr;
    shm::Seal seal{};
    Record* region = nullptr;  // That a window was last bound to.
    bool had_windows = false;
    std::span<shm::Sealed<shm::KeyPart>> parts{};

    // A peer may have invalidated a window.
    bool is_in_force() const { return seal != shm::Seal::kNone && entry->has(seal); }
  };

  Record* find(uint32_t key) UROCE_REQUIRES(lock_);
  void write(Record& record, bool in_force) UROCE_REQUIRES(lock_);
  void mark_free(Record& record) UROCE_REQUIRES(lock_);
  Status check(const Binding& binding, const QpContext& qp) UROCE_REQUIRES(lock_);
  Status check(const KeyChange& change, const QpContext& qp) UROCE_REQUIRES(lock_);

  shm::TableOwner<shm::Sealed<Mkey>> table_;
  IndexPool indexes_;
  uint64_t salt_;
  bool repeats_top_byte_;  // See whole_key.
  Spinlock lock_;
  std::unordered_map<uint32_t, Record> records_ UROCE_GUARDED_BY(lock_);  // By index. They outlast their keys.
  std::unordered_set<Record*> windows_ UROCE_GUARDED_BY(lock_);
  uint32_t generation_ UROCE_GUARDED_BY(lock_) = 0;
};

}  // namespace uroce::engine
