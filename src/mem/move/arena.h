// The file that holds a process's shared pages, and the moving of pages in and out of it.
#pragma once

#include <atomic>

#include "base/system.h"
#include "mem/areas.h"
#include "mem/span.h"

namespace uroce::mem {

class Arena {
 public:
  enum class Writers : uint8_t { kNone, kOtherThreads };

  Arena();
  int file() const { return file_.get(); }
  bool holds(const Area& area) const { return area.file == id_; }

  // Returns where the move stopped: the span's end, unless the kernel refused something.
  uint64_t move_in(Span span, Writers writers);

  // Makes one of our areas private again and leaves the arena's copy. Nothing else may use the area meanwhile.
  bool copy_out(const Area& area) const noexcept;
  // The same, giving up the arena's copy as it goes.
  bool move_out(const Area& area) const noexcept;
  void erase(uint64_t offset, uint64_t size) const noexcept;

  // Replaces our pages in `range` by fresh private ones, so that MADV_DONTNEED and MADV_FREE mean what they should.
  void detach(Range range) const noexcept;

 private:
  bool store(Range pages, uint64_t layer_base) const;
  bool map(Range pages, uint64_t layer_base, bool first) const;

  Fd file_;
  Fd reopened_;
  Fd page_table_;
  FileId id_{};
  std::atomic<uint64_t> lowest_ = UINT64_MAX;
  std::atomic<uint64_t> highest_ = 0;
};

}  // namespace uroce::mem
