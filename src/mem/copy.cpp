#include "mem/copy.h"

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

}  // namespace

void copy_long_tail_last(std::byte* to, const std::byte* from, size_t size) noexcept {
  [[maybe_unused]] const DeviceAccess access;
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

bool fault_in(Range range, bool for_writing) {
  const uint64_t begin = round_down(range.begin, page_size());
  return madvise(pointer_to(begin), range.end - begin, for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

}  // namespace uroce::mem
