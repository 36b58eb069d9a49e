// This process's mappings of the files that one process has listed.
#pragma once

#include "base/spinlock.h"
#include "base/system.h"
#include "mem/span.h"

namespace uroce::mem {

class FileViews : Immovable {
 public:
  FileViews(pid_t owner, const FileTable& table) : owner_(owner), table_(table) {}

  // Of a file that a valid key names. Null if it cannot be opened; the copied tier reaches the same pages.
  std::byte* find(uint64_t serial) noexcept {
    const View& view = views_[serial % kListedFiles];
    return view.serial.load(std::memory_order_acquire) == serial ? view.mapping.data() : map(serial);
  }
  // So that we do not keep their pages in use.
  void drop_withdrawn() noexcept;

 private:
  struct View {
    std::atomic<uint64_t> serial;
    Mapping mapping;
  };

  std::byte* map(uint64_t serial) noexcept;

  pid_t owner_;
  const FileTable& table_;
  Spinlock lock_;
  std::array<View, kListedFiles> views_{};
};

}  // namespace uroce::mem
