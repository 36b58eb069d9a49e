#include "mem/address_space.h"

#include <sys/uio.h>

#include <mutex>

namespace uroce::mem {

AddressSpace::AddressSpace(pid_t pid, Fd arena, Fd memory_file, const FileTable& files)
    : pid_(pid), arena_(std::move(arena)), memory_file_(std::move(memory_file)), files_(pid, files) {}

AddressSpace::~AddressSpace() {
  for (const Window& window : windows_) {
    if (window.data != nullptr) munmap(window.data, kWindowBytes);
  }
}

bool AddressSpace::is_window(uint64_t address) const {
  return std::ranges::any_of(windows_, [&](const Window& window) {
    return window.number_plus_one != 0 && address - address_of(window.data) < kWindowBytes;
  });
}

// Null when no window can be had; the copied tier reaches the same pages.
[[gnu::noinline]] std::byte* AddressSpace::find_window(uint64_t number) {
  const std::lock_guard lock{mapping_};
  for (size_t probe = 0; probe < kWindows; ++probe) {
    Window& window = windows_[(number + probe) % kWindows];
    if (window.number_plus_one == number + 1) return window.data;
    if (window.number_plus_one != 0) continue;
    void* data = mmap(nullptr, kWindowBytes, PROT_READ | PROT_WRITE, MAP_SHARED, arena_.get(),
                      static_cast<off_t>(number * kWindowBytes));
    if (data == MAP_FAILED) return nullptr;
    madvise(data, kWindowBytes, MADV_DONTDUMP);
    window.data = static_cast<std::byte*>(data);
    window.number_plus_one = number + 1;
    return window.data;
  }
  return nullptr;
}

[[gnu::noinline]] bool AddressSpace::write_slowly(std::byte* mapped, uint64_t address, Piece piece) {
  if (piece.data != nullptr) return copy_by_kernel(Direction::kToOwner, address, piece);
  if (mapped != nullptr) {
    std::memset(mapped, 0, piece.size);
    return true;
  }
  std::array<std::byte, 4096> zeros{};
  for (size_t done = 0; done < piece.size; done += zeros.size()) {
    if (!copy_by_kernel(Direction::kToOwner, address + done, {zeros.data(), std::min(zeros.size(), piece.size - done)}))
      return false;
  }
  return true;
}

[[gnu::noinline]] bool AddressSpace::copy_by_kernel(Direction direction, uint64_t address, Piece piece) {
  constexpr size_t kMostPerCall = size_t{1} << 30;
  const bool writing = direction == Direction::kToOwner;
  while (piece.size > 0) {
    // The kernel copies one vector after another, so the tail as a vector of its own arrives last.
    const size_t size = std::min(piece.size, kMostPerCall);
    const size_t body = size > kTailBytes ? size - kTailBytes : size;
    long done = 0;
    if (const pid_t pid = pid_.load(std::memory_order_relaxed); pid != 0) {
      const iovec local{piece.data, size};
      const std::array remote{iovec{pointer_to(address), body}, iovec{pointer_to(address + body), size - body}};
      done = syscall(writing ? SYS_process_vm_writev : SYS_process_vm_readv, pid, &local, 1, remote.data(),
                     body < size ? 2 : 1, 0);
      if (done < 0 && errno != EFAULT && errno != ENOMEM) {  // Yama or seccomp: use the file from now on.
        pid_ = 0;
        continue;
      }
    } else {
      done = syscall(writing ? SYS_pwrite64 : SYS_pread64, memory_file_.get(), piece.data, body, address);
    }
    if (done <= 0) return false;
    address += done;
    piece = {piece.data + done, piece.size - done};
  }
  return true;
}

bool fault_in(Range range, bool for_writing) {
  const uint64_t begin = round_down(range.begin, page_size());
  return madvise(pointer_to(begin), range.end - begin, for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
}

}  // namespace uroce::mem
