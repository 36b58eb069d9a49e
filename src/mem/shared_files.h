// Lists the files behind registered MAP_SHARED memory, which needs no move: memfds, tmpfs and huge pages.
#pragma once

#include <functional>
#include <vector>

#include "base/clock.h"
#include "mem/span.h"

namespace uroce::mem {

class SharedFiles : Immovable {
 public:
  // `on_withdrawal` is for telling those who have mapped the file with that serial.
  explicit SharedFiles(std::function<void(uint32_t)> on_withdrawal) : on_withdrawal_(std::move(on_withdrawal)) {}

  std::vector<Span> share(Range region, const Areas& areas);
  // No peer may be using them.
  void release(const std::vector<Span>& spans);

 private:
  struct Hold {
    Fd path;            // O_PATH, since closing any other descriptor would drop the program's locks on the file.
    ListedFile file{};  // All zeros while the entry is free.
    size_t users = 0;
    Instant since;
  };

  // The index of an entry that covers these offsets of the area's file.
  std::optional<size_t> entry_for(const Area& area, Range offsets);
  void shun(FileId file);

  std::function<void(uint32_t)> on_withdrawal_;
  std::array<Hold, kListedFiles> holds_;
  uint32_t listings_ = 0;
  std::vector<std::pair<FileId, Instant>> shunned_;  // Not worth another try before then.
};

}  // namespace uroce::mem
