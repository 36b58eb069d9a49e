// liburoce-strict.so, which only --strict preloads: tells of each call by which a program can lose registered memory.
// Each goes on to the next library's, where a registration cache may be listening too.
#include <malloc.h>
#include <sys/mman.h>

#include <cstdarg>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"
#include "base/imports.h"
#include "base/linux_abi.h"

using namespace uroce;
using inspect::MemoryLoss;
using Kind = MemoryLoss::Kind;

namespace {

// Around the call. It must keep the call's errno.
class Watch : Immovable {
 public:
  explicit Watch(const MemoryLoss& loss)
      : loss_(loss),
        expected_(loss.range),
        serial_(uroce_watches_memory(loss.called_from) ? keeping_errno([&] { return uroce_before_loss(&loss); }) : 0) {}
  ~Watch() {
    if (serial_ != 0) keeping_errno([&] { return uroce_after_loss(serial_, expected_, &loss_), 0; });
  }
  // Unless this is called, all of it was lost.
  void lost_only(mem::Range range) { loss_.range = range; }

 private:
  template <class Work>
  static auto keeping_errno(Work work) -> decltype(work()) {
    const int error = errno;
    const auto result = work();
    errno = error;
    return result;
  }

  MemoryLoss loss_;
  mem::Range expected_;
  uint64_t serial_;
};

mem::Range pages_at(const void* address, size_t size) {
  return {address_of(address), address_of(address) + round_up(size, page_size())};
}

auto next_malloc_usable_size() { return UROCE_NEXT(malloc_usable_size); }
auto next_realloc() { return UROCE_NEXT(realloc); }
auto next_munmap() { return UROCE_NEXT(munmap); }
auto next_mmap() { return UROCE_NEXT(mmap); }
auto next_mremap() { return UROCE_NEXT(mremap); }
auto next_madvise() { return UROCE_NEXT(madvise); }

// dlsym may itself free something, which then leaks.
void free_in_next(void* block) {
  [[gnu::tls_model("initial-exec")]] static constinit thread_local std::atomic<bool> is_looking = false;
  static constinit std::atomic<decltype(&free)> next = nullptr;
  if (next.load() == nullptr && !is_looking.exchange(true)) {
    next = UROCE_NEXT(free);
    is_looking = false;
  }
  if (const auto found = next.load()) found(block);
}

// An allocator that cannot tell the size of its blocks is still seen when it calls munmap or madvise.
constinit std::atomic<bool> can_tell_sizes = false;

// Later, the caller could be an allocator that holds its lock, or dlsym itself.
[[gnu::constructor]] void find_next_functions() {
  free_in_next(nullptr);
  next_realloc(), next_munmap(), next_mmap(), next_mremap(), next_madvise();
  can_tell_sizes = object_holding(reinterpret_cast<void*>(UROCE_NEXT(free))) ==
                   object_holding(reinterpret_cast<void*>(next_malloc_usable_size()));
}

bool is_watched(const void* block, const void* called_from) {
  return block != nullptr && uroce_watches_memory(called_from) && can_tell_sizes;
}

MemoryLoss freeing_of(void* block, const char* call, const void* called_from) {
  return {Kind::kFreed, {address_of(block), address_of(block) + next_malloc_usable_size()(block)}, call, called_from};
}

}  // namespace

UROCE_INTERPOSE void free(void* ptr) noexcept {
  if (!is_watched(ptr, __builtin_return_address(0))) return free_in_next(ptr);
  const Watch watch{freeing_of(ptr, "free", __builtin_return_address(0))};
  free_in_next(ptr);
}

UROCE_INTERPOSE void* realloc(void* ptr, size_t size) noexcept {
  if (!is_watched(ptr, __builtin_return_address(0))) return next_realloc()(ptr, size);
  const Watch watch{freeing_of(ptr, "realloc", __builtin_return_address(0))};
  return next_realloc()(ptr, size);
}

UROCE_INTERPOSE int malloc_trim(size_t pad) noexcept {
  const Watch watch{{Kind::kFreed, {}, "malloc_trim", __builtin_return_address(0)}};
  return UROCE_NEXT(malloc_trim)(pad);
}

UROCE_INTERPOSE int munmap(void* addr, size_t len) noexcept {
  Watch watch{{Kind::kUnmapped, pages_at(addr, len), "munmap", __builtin_return_address(0)}};
  const int result = next_munmap()(addr, len);
  if (result != 0) watch.lost_only({});
  return result;
}

UROCE_INTERPOSE void* mmap(void* addr, size_t len, int prot, int flags, int fd, off_t offset) noexcept {
  if ((flags & MAP_FIXED) == 0) return next_mmap()(addr, len, prot, flags, fd, offset);
  Watch watch{{Kind::kReplaced, pages_at(addr, len), "mmap", __builtin_return_address(0)}};
  void* result = next_mmap()(addr, len, prot, flags, fd, offset);
  if (result == MAP_FAILED) watch.lost_only({});
  return result;
}

// A card keeps the pages that move, but no longer at the addresses that the program knows its key by.
UROCE_INTERPOSE void* mremap(void* addr, size_t old_len, size_t new_len, int flags, ...) noexcept {
  va_list rest;
  va_start(rest, flags);
  void* target = (flags & MREMAP_FIXED) != 0 ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  const mem::Range before = pages_at(addr, old_len);
  Watch source{{Kind::kUnmapped, before, "mremap", __builtin_return_address(0)}};
  Watch destination{
      {Kind::kReplaced, pages_at(target, target != nullptr ? new_len : 0), "mremap", __builtin_return_address(0)}};
  void* result = next_mremap()(addr, old_len, new_len, flags, target);
  if (result == addr) source.lost_only({pages_at(addr, new_len).end, before.end});
  if (result == MAP_FAILED) source.lost_only({}), destination.lost_only({});
  return result;
}

// MADV_FREE is not among these, since pinned pages are never reclaimed.
UROCE_INTERPOSE int madvise(void* addr, size_t len, int advice) noexcept {
  if (advice != MADV_DONTNEED && advice != MADV_DONTNEED_LOCKED && advice != MADV_REMOVE)
    return next_madvise()(addr, len, advice);
  Watch watch{{advice == MADV_REMOVE ? Kind::kRemoved : Kind::kDiscarded, pages_at(addr, len), "madvise",
               __builtin_return_address(0)}};
  const int result = next_madvise()(addr, len, advice);
  if (result != 0) watch.lost_only({});
  return result;
}
