#include "cli/child.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error_names.h"
#include "base/system.h"

namespace uroce::cli {
namespace {

constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;
constexpr size_t kOutputKept = 1 << 20;

// Turns the child's end, and requests to stop, into something that can be polled.
class SignalWatch : Immovable {
 public:
  SignalWatch() {
    sigset_t watched;
    sigemptyset(&watched);
    for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) sigaddset(&watched, number);
    std::signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &watched, &before_);
    fd_ = Fd{checked(signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd")};
  }
  ~SignalWatch() { restore(); }

  void restore() const { sigprocmask(SIG_SETMASK, &before_, nullptr); }
  int descriptor() const { return fd_.get(); }
  // 0 if none has come.
  int next() const {
    signalfd_siginfo info{};
    return read(fd_.get(), &info, sizeof info) > 0 ? static_cast<int>(info.ssi_signo) : 0;
  }

 private:
  sigset_t before_{};
  Fd fd_;
};

// Gives what read() gave.
ssize_t collect(const Fd& pipe, std::string& output) {
  std::array<char, 65536> chunk{};
  const ssize_t size = read(pipe.get(), chunk.data(), chunk.size());
  if (size > 0) output.append(chunk.data(), size);
  if (output.size() > 2 * kOutputKept) output.erase(0, output.size() - kOutputKept);
  return size;
}

// Leaves it unreaped, so that its process group's number stays ours.
bool has_ended(pid_t child) {
  siginfo_t info{};
  return waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

}  // namespace

std::string ChildResult::verdict() const {
  if (end == End::kTimedOut) return "timeout";
  if (end == End::kExited) return code == 0 ? "pass" : fmt::format("exit {}", code);
  return signal_name(code) != nullptr ? signal_name(code) : fmt::format("signal {}", code);
}

void become(std::vector<std::string> command, const std::map<std::string, std::string>& environment) {
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments[0], arguments.data());
  const int error = errno;
  fmt::print(stderr, "uroce: cannot run '{}': {}\n", command[0], std::generic_category().message(error));
  std::_Exit(error == ENOENT ? kNotFound : kCannotRun);
}

ChildResult run_child(const std::vector<std::string>& command, const std::map<std::string, std::string>& environment,
                      std::chrono::duration<double> limit) {
  const SignalWatch signals;
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "pipe");
  const Fd from_child{ends[0]};
  Fd to_parent{ends[1]};
  const auto start = std::chrono::steady_clock::now();
  const pid_t child = checked(fork(), "fork");
  setpgid(child, child);  // In both processes, since either may run first.
  if (child == 0) {
    signals.restore();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(to_parent.get(), STDOUT_FILENO);
    dup2(to_parent.get(), STDERR_FILENO);
    become(command, environment);
  }
  to_parent = Fd{};
  fcntl(from_child.get(), F_SETFL, O_NONBLOCK);

  ChildResult result{};
  std::array<pollfd, 2> watched{{{signals.descriptor(), POLLIN, 0}, {from_child.get(), POLLIN, 0}}};
  int signal = 0;
  bool ended = false;
  while (!(ended = has_ended(child)) && (signal == 0 || signal == SIGCHLD) && result.time < limit) {
    poll(watched.data(), watched.size(), static_cast<int>(std::min((limit - result.time).count(), 60.0) * 1000) + 1);
    if (collect(from_child, result.output) == 0) watched[1].fd = -1;
    signal = signals.next();
    result.time = std::chrono::steady_clock::now() - start;
  }
  kill(-child, SIGKILL);
  kill(child, SIGKILL);  // It may have left its group.
  int status = 0;
  waitpid(child, &status, 0);
  if (signal != 0 && signal != SIGCHLD) throw Interrupted{signal};
  // Bounded, since a process that left the group may go on writing.
  for (int chunks = 0; chunks < 16 && collect(from_child, result.output) > 0; ++chunks) {
  }
  result.output.erase(0, result.output.size() - std::min(result.output.size(), kOutputKept));
  using enum ChildResult::End;
  result.end = !ended ? kTimedOut : (WIFSIGNALED(status) ? kSignalled : kExited);
  result.code = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status);
  return result;
}

}  // namespace uroce::cli
