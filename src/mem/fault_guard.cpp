#include "mem/fault_guard.h"

#include <ucontext.h>

#include <algorithm>

// The C library's own, which neither our interposer nor a sanitizer replaces.
extern "C" int libc_sigaction(int signal, const struct sigaction* action, struct sigaction* old) asm("__sigaction");

// The linker's bounds of the table.
[[gnu::weak, gnu::visibility("hidden")]] extern const uroce::FaultFixup first_fixup asm("__start_uroce_fault_fixups");
[[gnu::weak, gnu::visibility("hidden")]] extern const uroce::FaultFixup end_of_fixups asm("__stop_uroce_fault_fixups");

namespace uroce::mem {
namespace {

constexpr std::array kFaultSignals{SIGSEGV, SIGBUS};

// Two for each signal, so that a handler never reads one that is being changed.
struct ProgramsAction {
  std::array<struct sigaction, 2> versions;
  std::atomic<unsigned> current;
};
constinit std::array<ProgramsAction, kFaultSignals.size()> programs_actions{};
constinit std::atomic<bool> installed = false;

size_t place_of(int signal) { return signal == SIGSEGV ? 0 : 1; }
struct sigaction programs_action(int signal) {
  const ProgramsAction& action = programs_actions[place_of(signal)];
  return action.versions[action.current % 2];
}

void change_mask(int how, const sigset_t* signals, sigset_t* old) {
  syscall(SYS_rt_sigprocmask, how, signals, old, _NSIG / 8);
}

void on_fault(int signal, siginfo_t* info, void* context);

// Ours runs on the stack, and with the mask, that the program asked for.
void set_programs_action(int signal, const struct sigaction& action) {
  ProgramsAction& stored = programs_actions[place_of(signal)];
  stored.versions[(stored.current + 1) % 2] = action;
  ++stored.current;
  struct sigaction ours = action;
  ours.sa_sigaction = on_fault;
  ours.sa_flags = static_cast<int>((static_cast<unsigned>(action.sa_flags) | SA_SIGINFO) & ~SA_RESETHAND);
  libc_sigaction(signal, &ours, nullptr);
}

void pass_to_program(int signal, siginfo_t* info, void* context) {
  const struct sigaction action = programs_action(signal);
  const bool sent = info->si_code <= 0;
  const bool blocked = !sent && (fault_state.blocked_by_program >> place_of(signal) & 1) != 0;
  if (action.sa_handler == SIG_IGN && sent) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || blocked) {
    const struct sigaction by_default {};
    libc_sigaction(signal, &by_default, nullptr);
    if (sent) raise(signal);  // A real fault happens again on return, and the core dump shows where.
    return;
  }
  if ((action.sa_flags & SA_RESETHAND) != 0) set_programs_action(signal, {});
  (action.sa_flags & SA_SIGINFO) != 0 ? action.sa_sigaction(signal, info, context) : action.sa_handler(signal);
}

bool apply_fixup([[maybe_unused]] ucontext_t& context) {
#ifdef __x86_64__
  const auto address_in = [](const int32_t& field) { return static_cast<greg_t>(address_of(&field)) + field; };
  greg_t& instruction = context.uc_mcontext.gregs[REG_RIP];
  for (uint64_t place = address_of(&first_fixup); place < address_of(&end_of_fixups); place += sizeof(FaultFixup)) {
    const auto& fixup = *reinterpret_cast<const FaultFixup*>(pointer_to(place));
    if (instruction < address_in(fixup.begin) || instruction >= address_in(fixup.end)) continue;
    instruction = address_in(fixup.resume);
    return true;
  }
#endif
  return false;
}

void on_fault(int signal, siginfo_t* info, void* context) {
  if (info->si_code > 0 && apply_fixup(*static_cast<ucontext_t*>(context))) return;
  FaultGuard* guard = fault_state.guard;
  // A vector load may begin before the first byte. An address that no program can have is reported as none.
  const auto is_hit = [&](Range range) {
    return info->si_code == SI_KERNEL ||
           Range{round_down(range.begin, kCacheLine), round_up(range.end, kCacheLine)}.contains(
               address_of(info->si_addr));
  };
  if (guard == nullptr || info->si_code <= 0 || std::ranges::none_of(guard->touched, is_hit))
    return pass_to_program(signal, info, context);
  change_mask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
  siglongjmp(guard->resume, 1);
}

}  // namespace

void install_fault_handler() {
  if (installed) return;
  for (const int signal : kFaultSignals) {
    struct sigaction programs {};
    libc_sigaction(signal, nullptr, &programs);
    set_programs_action(signal, programs);
  }
  installed = true;
}

bool exchange_fault_action(int signal, const struct sigaction* action, struct sigaction* old) noexcept {
  if (!installed || (signal != SIGSEGV && signal != SIGBUS)) return false;
  const struct sigaction before = programs_action(signal);
  if (action != nullptr) set_programs_action(signal, *action);
  if (old != nullptr) *old = before;
  return true;
}

void unblock_faults() noexcept {
  sigset_t faults;
  sigset_t before{};
  sigemptyset(&faults);
  for (const int signal : kFaultSignals) sigaddset(&faults, signal);
  change_mask(SIG_UNBLOCK, &faults, &before);
  for (const int signal : kFaultSignals)
    fault_state.blocked_by_program |= sigismember(&before, signal) << place_of(signal);
  fault_state.can_fault = true;
}

void restore_signal_mask() noexcept {
  fault_state.can_fault = false;
  if (fault_state.blocked_by_program == 0) return;
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int signal : kFaultSignals) {
    if ((fault_state.blocked_by_program >> place_of(signal) & 1) != 0) sigaddset(&blocked, signal);
  }
  fault_state.blocked_by_program = 0;
  change_mask(SIG_BLOCK, &blocked, nullptr);
}

}  // namespace uroce::mem
