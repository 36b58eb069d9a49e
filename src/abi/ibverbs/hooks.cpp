#include "abi/ibverbs/hooks.h"

#include <fcntl.h>

#include "abi/ibverbs/boundary.h"

using namespace uroce;

UROCE_EXPORT bool uroce_find_path(const char* path, bool follow, verbs::SysfsEntry* entry) noexcept {
  std::optional<verbs::SysfsEntry> found;
  abi::zero_or_errno(path, [&] { found = verbs::find_in_sysfs(path, follow); });
  if (found) *entry = std::move(*found);
  return found.has_value();
}

UROCE_EXPORT void uroce_before_discard(void* address, size_t size) noexcept {
  verbs::Runtime* runtime = verbs::current_runtime();
  const mem::Arena* arena = runtime == nullptr ? nullptr : runtime->engine().pages().arena();
  const uint64_t begin = address_of(address);
  if (arena != nullptr && begin % page_size() == 0) arena->detach({begin, begin + round_up(size, page_size())});
}

UROCE_EXPORT void uroce_before_exit() noexcept { verbs::before_abrupt_exit(); }

UROCE_EXPORT int uroce_first_own_descriptor(unsigned first, unsigned last) noexcept {
  while (const auto fd = OwnDescriptors::first_within(first, last)) {
    // All of ours are close-on-exec. Any other has been put in its place by dup2.
    if (fcntl(static_cast<int>(*fd), F_GETFD) == FD_CLOEXEC) return static_cast<int>(*fd);
    first = *fd + 1;
  }
  return -1;
}
