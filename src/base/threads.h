// Waiting for another thread, and what the kernel says of one.
#pragma once

#include <sys/types.h>

#include <cstdint>

namespace uroce {

// Unique among the running threads of this process.
inline const void* this_thread() noexcept { return __builtin_thread_pointer(); }

// The kernel's number for this thread, with no system call but the first.
pid_t this_thread_id() noexcept;
// In the child of a fork.
void forget_threads() noexcept;

inline void relax_cpu() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Nothing on x86, where a locked instruction is a full fence and loads and stores each keep their order. On Arm, a
// plain load can pass an atomic store or exchange, and plain accesses pass each other.
inline void fence_if_weakly_ordered() noexcept {
#ifndef __x86_64__
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

// Spins, then yields, then sleeps: the awaited thread may need this very core, and have a lower priority.
class Backoff {
 public:
  void pause() noexcept;
  bool has_spun() const { return pauses_ >= kSpins; }
  bool has_yielded() const { return pauses_ >= kSpins + kYields; }

 private:
  static constexpr uint32_t kSpins = 100;
  static constexpr uint32_t kYields = 200;
  uint32_t pauses_ = 0;
};

enum class ThreadState : uint8_t { kRunning, kAsleep, kStopped, kGone };
// Of a thread of any process in this PID namespace. One that cannot be looked at counts as running.
ThreadState state_of_thread(pid_t thread) noexcept;
// It is in no system call that could still be copying, and the kernel has taken it off its core.
inline bool is_off_cpu(pid_t thread) noexcept { return state_of_thread(thread) != ThreadState::kRunning; }

// Where a thread that is off its core will go on. 0 if we may not know, or it is running.
uint64_t next_instruction_of(pid_t thread) noexcept;

// Thread ids mean the same to two processes only if this does. 0 if it is not known.
uint64_t pid_namespace() noexcept;

// Each of uroce's own threads calls it, with 1 as it begins and -1 as it ends.
void count_own_thread(int change) noexcept;
// Not counting ours, or a main thread that has exited.
unsigned count_program_threads() noexcept;

// That this thread may run on.
unsigned count_usable_cpus() noexcept;

}  // namespace uroce
