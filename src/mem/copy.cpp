#include "mem/copy.h"

#include <linux/futex.h>

#include "base/linux_abi.h"

#ifdef UROCE_SANITIZE_thread
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace uroce::mem {
namespace {

// What orders a device's copy with the program's own accesses goes through the peer, where ThreadSanitizer cannot see.
struct DeviceAccess {
#ifdef UROCE_SANITIZE_thread
  DeviceAccess() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
  ~DeviceAccess() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
#endif
};

constinit std::atomic<int> own_memory_file = -1;

// MADV_POPULATE_READ and MADV_POPULATE_WRITE, of Linux 5.14.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;

// A futex call reads a word or adds 0 to it, and where the CPU would fault it gives EFAULT.
bool touch_each(Range pages, bool for_writing) {
  uint32_t unused = 0;
  for (uint64_t page = pages.begin; page < pages.end; page += page_size()) {
    const long result = for_writing ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0, page,
                                              FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0x7a5))
                                    : syscall(SYS_futex, page, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, &unused, 0);
    if (result < 0 && errno != EAGAIN) return false;
  }
  return true;
}

}  // namespace

void copy_long_tail_last(std::byte* to, const std::byte* from, size_t size) noexcept {
  [[maybe_unused]] const DeviceAccess access;
  fence_if_weakly_ordered();  // A QP's requests take effect in order, and a program may poll for the later one.
  if (size < kTailBytes) return static_cast<void>(std::memmove(to, from, size));
  uint64_t tail = 0;
  std::memcpy(&tail, from + size - kTailBytes, kTailBytes);
  std::memmove(to, from, size - kTailBytes);
  std::atomic_thread_fence(std::memory_order_release);
  std::memcpy(to + size - kTailBytes, &tail, kTailBytes);
}

void set_own_memory_file(int fd) noexcept { own_memory_file = fd; }

Copied force_copy(std::byte* to, const std::byte* from, size_t size) noexcept {
  std::array<std::byte, 4096> bounce;
  while (size > 0) {
    const size_t part = size > kTailBytes ? std::min(size - kTailBytes, bounce.size()) : size;
    const auto by_file = [&](long call, const std::byte* address) {
      return syscall(call, own_memory_file.load(), bounce.data(), part, address) == static_cast<long>(part);
    };
    if (!by_file(SYS_pread64, from) && !try_copy(bounce.data(), from, part)) return Copied::kSourceGone;
    if (!by_file(SYS_pwrite64, to) && !try_copy(to, bounce.data(), part)) return Copied::kDestinationGone;
    to += part, from += part, size -= part;
  }
  return Copied::kAll;
}

// With no guard, since a signal handler may be the caller.
bool can_populate() noexcept {
  static constinit std::atomic<int> known = -1;
  if (known < 0) {
    const uint64_t page = round_down(address_of(&known), page_size());
    known = syscall(SYS_madvise, page, page_size(), kPopulateWrite) == 0 ? 1 : 0;
  }
  return known != 0;
}

bool fault_in(Range range, bool for_writing) {
  const Range pages{round_down(range.begin, page_size()), range.end};
  if (!can_populate()) return touch_each(pages, for_writing);
  return madvise(pointer_to(pages.begin), pages.size(), for_writing ? kPopulateWrite : kPopulateRead) == 0;
}

}  // namespace uroce::mem
