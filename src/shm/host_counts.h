// Counts to which each process of a user, or of an isolated command, adds its share, with no daemon and no file.
// A share is the length of a read lock on the file of the network namespace. So it blocks nobody, a stopped process
// need not answer for it, and the kernel takes it away when its process dies.
#pragma once

#include <vector>

#include "base/ids.h"
#include "base/system.h"

namespace uroce::shm {

// Where the host allows no such lock, a process sees no share but its own.
class HostCounts {
 public:
  static constexpr uint64_t kLargestLimit = 1 << 20;
  struct Share {
    PeerId holder;
    uint64_t amount;
  };

  // `count` is any number that names it.
  void change(uint64_t count, PeerId self, uint64_t from, uint64_t to) noexcept;
  std::vector<Share> others(uint64_t count);

 private:
  int file();

  Fd file_;
};

}  // namespace uroce::shm
