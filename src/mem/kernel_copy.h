// Reaches another process's private memory, by system call.
#pragma once

#include <sys/uio.h>

#include <atomic>

#include "mem/local_bytes.h"

namespace uroce::mem {

// A page at a random address. Each call that names a process by number touches it first, and so fails if the number
// has come to mean another program.
Mapping make_canary();

enum class Direction : uint8_t { kToOwner, kFromOwner };
// Memory that is paged in on demand has the rights that its mapping has now.
enum class Paging : uint8_t { kPinned, kOnDemand };

class KernelCopy : Immovable {
 public:
  // `thread` is one of the owner's, or 0 if it is in another PID namespace. `memory_file` is its /proc/self/mem, and
  // may be absent.
  KernelCopy(pid_t thread, uint64_t canary, Fd memory_file)
      : thread_(thread), canary_(canary), memory_file_(std::move(memory_file)) {}

  void set_thread(pid_t thread) { thread_ = thread; }

  Copied copy(Direction direction, uint64_t address, Piece piece, Paging paging) noexcept;

  // For a copy that another process can call off, even while this thread is stopped just before it, by setting the
  // lengths in `source` to 0. That is one byte of scratch, and then the data. True if all `size` bytes were copied.
  bool can_be_called_off() const { return thread_.load(std::memory_order_relaxed) != 0; }
  bool copy_unless_called_off(Direction direction, uint64_t destination, size_t size,
                              const std::array<iovec, 2>& source) noexcept;

 private:
  long call(Direction direction, const iovec* local, size_t local_count, const iovec* remote, size_t remote_count);
  long by_call(Direction direction, uint64_t address, Piece piece);
  long by_file(Direction direction, uint64_t address, Piece piece) const;
  [[gnu::cold, gnu::noinline]] Copied by_bounce(Direction direction, uint64_t address, Piece piece) const;

  std::atomic<pid_t> thread_;  // 0 once the calls have been found forbidden.
  uint64_t canary_;
  Fd memory_file_;
};

}  // namespace uroce::mem
