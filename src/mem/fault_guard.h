// A card goes by the pages that it pinned, whatever the program has since unmapped or protected. Our copies use the
// program's mappings, so they can fault. A handler for SIGSEGV and SIGBUS recovers from those faults alone, and gives
// every other to the program as if it were not there.
#pragma once

#include <csetjmp>
#include <csignal>

#include "base/fault_fixup.h"
#include "mem/areas.h"

namespace uroce::mem {

// Before the first guarded access. Later calls do nothing.
void install_fault_handler();

// For the interposer. False if the signal is none of ours, or there is no handler yet.
bool exchange_fault_action(int signal, const struct sigaction* action, struct sigaction* old) noexcept;
// For the interposer: gives this thread back the signal mask that the program set.
void restore_signal_mask() noexcept;

struct FaultGuard {
  sigjmp_buf resume;
  std::array<Range, 2> touched;
};
struct FaultState {
  FaultGuard* guard;
  bool can_fault;  // The two signals are not blocked.
  uint8_t blocked_by_program;
};
[[gnu::tls_model("initial-exec")]] inline constinit thread_local FaultState fault_state{};
// The kernel ends a process whose thread faults with the signal blocked.
[[gnu::cold, gnu::noinline]] void unblock_faults() noexcept;
// Before code that has a FaultFixup.
inline void allow_faults() noexcept {
  if (!fault_state.can_fault) [[unlikely]]
    unblock_faults();
}

#ifdef __x86_64__
// Copies one Word. False if that faulted.
template <class Word>
bool try_move(std::byte* to, const std::byte* from, Word /*kind*/) noexcept {
#define UROCE_TRY_MOVE(scratch)                                           \
  asm goto("1: mov (%[from]), %%" scratch "\n mov %%" scratch             \
           ", (%[to])\n2:\n" UROCE_FAULT_FIXUP("1b", "2b", "%l[faulted]") \
           :                                                              \
           : [from] "r"(from), [to] "r"(to)                               \
           : "rax", "memory"                                              \
           : faulted)
  if constexpr (sizeof(Word) == 8) UROCE_TRY_MOVE("rax");
  if constexpr (sizeof(Word) == 4) UROCE_TRY_MOVE("eax");
  if constexpr (sizeof(Word) == 2) UROCE_TRY_MOVE("ax");
  if constexpr (sizeof(Word) == 1) UROCE_TRY_MOVE("al");
#undef UROCE_TRY_MOVE
  return true;
faulted:
  return false;
}
#endif

// False if `access` faulted within the two ranges. It must need no clean-up.
template <class Access>
[[gnu::noinline]] bool guarded(Range first, Range second, Access access) noexcept {
  allow_faults();
  FaultGuard guard;
  guard.touched = {first, second};
  FaultGuard* const outer = fault_state.guard;
  if (sigsetjmp(guard.resume, 0) != 0) {
    fault_state.guard = outer;
    return false;
  }
  fault_state.guard = &guard;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  access();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  fault_state.guard = outer;
  return true;
}

}  // namespace uroce::mem
