// Keeps our handler of faults in front of the program's, and out of its sight. See mem/fault_guard.h.
#include <csignal>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/interpose.h"

namespace {

auto next_sigaction() { return UROCE_NEXT(sigaction); }
auto next_signal() { return UROCE_NEXT(signal); }
auto next_sysv_signal() { return UROCE_NEXT(__sysv_signal); }
auto next_sigprocmask() { return UROCE_NEXT(sigprocmask); }
auto next_pthread_sigmask() { return UROCE_NEXT(pthread_sigmask); }

// The first call could be in a signal handler, where dlsym is not safe.
[[gnu::constructor]] void find_signal_calls() {
  next_sigaction();
  next_signal();
  next_sysv_signal();
  next_sigprocmask();
  next_pthread_sigmask();
}

sighandler_t exchange_handler(int number, sighandler_t handler, unsigned flags, decltype(&signal) otherwise) {
  struct sigaction action {};
  struct sigaction old {};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags);
  return handler != SIG_ERR && uroce_exchange_fault_action(number, &action, &old) ? old.sa_handler
                                                                                  : otherwise(number, handler);
}

}  // namespace

UROCE_INTERPOSE int sigaction(int sig, const struct sigaction* act, struct sigaction* oact) noexcept {
  return uroce_exchange_fault_action(sig, act, oact) ? 0 : next_sigaction()(sig, act, oact);
}

UROCE_INTERPOSE sighandler_t signal(int sig, sighandler_t handler) noexcept {
  return exchange_handler(sig, handler, SA_RESTART, next_signal());
}

// What signal() compiles to in strict ISO C.
UROCE_INTERPOSE sighandler_t __sysv_signal(int sig, sighandler_t handler) noexcept {
  return exchange_handler(sig, handler, SA_RESETHAND | SA_NODEFER, next_sysv_signal());
}

UROCE_INTERPOSE int sigprocmask(int how, const sigset_t* set, sigset_t* oset) noexcept {
  uroce_before_signal_mask_use();
  return next_sigprocmask()(how, set, oset);
}

UROCE_INTERPOSE int pthread_sigmask(int how, const sigset_t* newmask, sigset_t* oldmask) noexcept {
  uroce_before_signal_mask_use();
  return next_pthread_sigmask()(how, newmask, oldmask);
}
