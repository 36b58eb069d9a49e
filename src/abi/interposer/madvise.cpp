// Allocators rely on MADV_DONTNEED zeroing pages and on MADV_FREE succeeding. Neither holds for shared pages.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"
#include "base/linux_abi.h"

UROCE_INTERPOSE int madvise(void* addr, size_t len, int advice) noexcept {
  if (advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_DONTNEED_LOCKED) uroce_before_discard(addr, len);
  return static_cast<int>(syscall(SYS_madvise, addr, len, advice));
}
