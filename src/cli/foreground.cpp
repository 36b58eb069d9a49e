#include "cli/foreground.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>

#include "base/system.h"
#include "cli/child.h"

namespace uroce::cli {
namespace {

// A signal does not say whether it was sent to a process or to its group. This second member of the group tells: it
// keeps the signals blocked, and says on request whether one is waiting for it too.
class SignalWitness : Immovable {
 public:
  SignalWitness() {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
    socket_ = Fd{ends[0]};
    const Fd theirs{ends[1]};
    pid_ = checked(fork(), "fork");
    if (pid_ != 0) return;
    socket_ = Fd{};
    prctl(PR_SET_NAME, "signal-witness");  // Or `pkill uroce` would look like a signal to the group.
    for (int number = 0; read(theirs.get(), &number, sizeof number) == sizeof number;) {
      sigset_t asked;
      sigemptyset(&asked);
      sigaddset(&asked, number);
      // The sender may still be going through the group.
      constexpr timespec kPatience{0, 20'000'000};
      const bool has_it = sigtimedwait(&asked, nullptr, &kPatience) == number;
      send(theirs.get(), &has_it, sizeof has_it, MSG_NOSIGNAL);
    }
    std::_Exit(0);
  }
  ~SignalWitness() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  bool went_to_group(int number) const {
    bool has_it = false;
    return send(socket_.get(), &number, sizeof number, MSG_NOSIGNAL) > 0 &&
           read(socket_.get(), &has_it, sizeof has_it) > 0 && has_it;
  }

 private:
  Fd socket_;
  pid_t pid_;
};

}  // namespace

int run_in_foreground(const std::vector<std::string>& command, const std::map<std::string, std::string>& environment) {
  sigset_t watched;
  sigset_t before;
  sigemptyset(&watched);
  for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM})
    sigaddset(&watched, number);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &watched, &before);
  const pid_t child = checked(fork(), "fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // The one signal that we cannot pass on.
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    become(command, environment);
  }
  const SignalWitness witness;  // After the command, so that whatever it has seen the command has had too.
  int status = 0;
  while (waitpid(child, &status, WNOHANG) != child) {
    const int number = sigwaitinfo(&watched, nullptr);
    if (number > 0 && number != SIGCHLD && !(witness.went_to_group(number) && getpgid(child) == getpgrp()))
      kill(child, number);
  }
  return status;
}

[[noreturn]] void die_by(int signal) {
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  raise(signal);
  std::_Exit(128 + signal);
}

}  // namespace uroce::cli
