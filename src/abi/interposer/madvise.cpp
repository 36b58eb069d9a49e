// Allocators rely on MADV_DONTNEED zeroing pages and on MADV_FREE succeeding. Neither holds for shared pages.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"
#include "base/linux_abi.h"

namespace {

// A registration cache may have patched the C library's. An allocator that calls before this is known may be holding a
// lock that dlsym needs.
constinit std::atomic<decltype(&madvise)> next_madvise = nullptr;
[[gnu::constructor]] void find_madvise() { next_madvise = UROCE_NEXT(madvise); }

}  // namespace

UROCE_INTERPOSE int madvise(void* addr, size_t len, int advice) noexcept {
  if (advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_DONTNEED_LOCKED) uroce_before_discard(addr, len);
  const auto next = next_madvise.load();
  return next != nullptr ? next(addr, len, advice) : static_cast<int>(syscall(SYS_madvise, addr, len, advice));
}
