// This process's mappings of the files that one process has listed.
#pragma once

#include "base/spinlock.h"
#include "base/system.h"
#include "mem/span.h"

namespace uroce::mem {

class FileViews : Immovable {
 public:
  // `owner` is any of its threads.
  explicit FileViews(pid_t owner) : owner_(owner) {}

  void set_owner(pid_t owner) { owner_ = owner; }

  // Of a file that a valid key names. Null if it cannot be opened; the kernel reaches the same pages.
  std::byte* find(const ListedFile& file) noexcept;
  // So that we do not keep its pages in use. The owner has waited for everyone who could be using them.
  void drop(uint32_t serial) noexcept;

 private:
  struct View {
    uint32_t serial;
    Mapping mapping;
  };

  pid_t owner_;
  Spinlock lock_;
  std::array<View, kListedFiles> views_ UROCE_GUARDED_BY(lock_){};
};

}  // namespace uroce::mem
