// The owner's side of the key table: issuing keys, and binding windows.
#pragma once

#include <span>
#include <unordered_set>

#include "base/index_pool.h"
#include "base/spinlock.h"
#include "engine/keys.h"

namespace uroce::engine {

struct Grant {
  KeyKind kind;
  PdId pd;
  uint32_t access;
  uint64_t iova;
  uint64_t length;
  uint64_t address;
  std::span<const mem::Span> spans;  // Inside the segment.
};

struct Binding {
  uint32_t window;  // Its key before the bind.
  uint32_t new_key;
  uint32_t region;
  uint32_t access;
  uint64_t iova;
  uint64_t length;
  KeyKind kind;  // What the call that was used can bind.
};

// After withdrawing anything, the caller waits out initiators before the entry or its memory is used again.
class KeyTable : Immovable {
 public:
  explicit KeyTable(SharedMemory& shared);

  // These need the control lock.
  uint32_t reserve(KeyKind kind, PdId pd);
  void grant(uint32_t key, const Grant& grant);
  // Withdraws nothing, and gives the number of windows, if any are bound to the region.
  uint32_t withdraw(uint32_t key);
  void release(uint32_t key);

  // A bind is two steps, since peers may still be using what a type 1 window granted before.
  Status begin_bind(const Binding& binding, const QpContext& qp) noexcept;
  Status finish_bind(const Binding& binding, const QpContext& qp) noexcept;

  // Needs the control lock.
  void unbind_windows_of(QueueNumber qp);

 private:
  Status check(const Binding& binding, const QpContext& qp) const;
  void unbind(Mkey& window);

  SharedMemory& shared_;
  IndexPool indexes_;
  std::unordered_set<uint32_t> type_2_windows_;  // Their indexes.
  uint64_t salt_;
  Spinlock lock_;
};

}  // namespace uroce::engine
