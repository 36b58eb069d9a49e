// A program that closes all of its descriptors leaves ours open. On a card, too, its queues would go on working.
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"
#include "base/linux_abi.h"

namespace {

auto next_close() { return UROCE_NEXT(close); }

// The first close could be in a signal handler, where dlsym is not safe.
[[gnu::constructor]] void find_close() { next_close(); }

}  // namespace

UROCE_INTERPOSE int close(int fd) { return uroce_first_own_descriptor(fd, fd) < 0 ? next_close()(fd) : 0; }

UROCE_INTERPOSE int close_range(unsigned fd, unsigned max_fd, int flags) noexcept {
  const auto close_all = [flags](unsigned first, unsigned last) {
    return static_cast<int>(syscall(SYS_close_range, first, last, flags));
  };
  for (int own = 0; (own = uroce_first_own_descriptor(fd, max_fd)) >= 0; fd = own + 1) {
    if (static_cast<unsigned>(own) > fd && close_all(fd, own - 1) != 0) return -1;
    if (static_cast<unsigned>(own) == max_fd) return 0;
  }
  return close_all(fd, max_fd);
}

UROCE_INTERPOSE void closefrom(int lowfd) noexcept {
  if (close_range(std::max(lowfd, 0), UINT_MAX, 0) != 0) UROCE_NEXT(closefrom)(lowfd);
}
