#include "cli/child.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <optional>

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

// Whatever is left in its process group ends with it.
class Child : Immovable {
 public:
  Child(size_t number, const Job& job, const SignalWatch& signals) : number_(number), limit_(job.limit) {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "pipe");
    output_ = Fd{ends[0]};
    const Fd to_parent{ends[1]};
    pid_ = checked(fork(), "fork");
    setpgid(pid_, pid_);  // In both processes, since either may run first.
    if (pid_ == 0) {
      signals.restore();
      dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      dup2(to_parent.get(), STDOUT_FILENO);
      dup2(to_parent.get(), STDERR_FILENO);
      prepare_or_exit(job.prepare);
      become(job.command, job.environment);
    }
    fcntl(output_.get(), F_SETFL, O_NONBLOCK);
  }
  ~Child() {
    if (pid_ != 0) reap();
  }

  size_t number() const { return number_; }
  int descriptor() const { return output_.get(); }
  std::chrono::duration<double> time_left() const { return limit_ - (std::chrono::steady_clock::now() - started_); }

  // False if there was nothing to read.
  bool collect() {
    std::array<char, 65536> chunk{};
    const ssize_t size = read(output_.get(), chunk.data(), chunk.size());
    if (size == 0) output_ = Fd{};
    if (size > 0) result_.output.append(chunk.data(), size);
    if (result_.output.size() > 2 * kOutputKept) result_.output.erase(0, result_.output.size() - kOutputKept);
    return size > 0;
  }

  // Empty while it may go on.
  std::optional<ChildResult> finish_if_over() {
    siginfo_t info{};
    // It is left unreaped, so that its process group's number stays ours.
    const bool ended = waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
    if (!ended && time_left().count() > 0) return std::nullopt;
    result_.time = limit_ - time_left();
    const int status = reap();
    // Bounded, since a process that left the group may go on writing.
    for (int chunks = 0; chunks < 16 && collect(); ++chunks) {
    }
    result_.output.erase(0, result_.output.size() - std::min(result_.output.size(), kOutputKept));
    using enum ChildResult::End;
    result_.end = !ended ? kTimedOut : (WIFSIGNALED(status) ? kSignalled : kExited);
    result_.code = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status);
    return std::move(result_);
  }

 private:
  static void prepare_or_exit(const std::function<void()>& prepare) {
    try {
      if (prepare) prepare();
    } catch (const std::exception& error) {
      fmt::print(stderr, "uroce: {}\n", error.what());
      std::_Exit(kCannotRun);
    }
  }

  int reap() {
    kill(-pid_, SIGKILL);
    kill(pid_, SIGKILL);  // It may have left its group.
    int status = 0;
    waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

  size_t number_;
  std::chrono::duration<double> limit_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  pid_t pid_ = 0;
  Fd output_;
  ChildResult result_{};
};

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

void run_children(size_t count, size_t at_once, const std::function<Job(size_t)>& start,
                  const std::function<void(size_t, ChildResult)>& finish) {
  const SignalWatch signals;
  std::list<Child> running;
  for (size_t started = 0; started < count || !running.empty();) {
    for (; started < count && running.size() < at_once; ++started)
      running.emplace_back(started, start(started), signals);
    std::vector<pollfd> watched{{signals.descriptor(), POLLIN, 0}};
    double seconds = 60;
    for (const Child& child : running) {
      watched.push_back({child.descriptor(), POLLIN, 0});
      seconds = std::clamp(child.time_left().count(), 0.0, seconds);
    }
    poll(watched.data(), watched.size(), static_cast<int>(seconds * 1000) + 1);
    if (const int signal = signals.next(); signal != 0 && signal != SIGCHLD) throw Interrupted{signal};
    running.remove_if([&](Child& child) {
      child.collect();
      std::optional<ChildResult> result = child.finish_if_over();
      if (result) finish(child.number(), std::move(*result));
      return result.has_value();
    });
  }
}

ChildResult run_child(const Job& job) {
  ChildResult only{};
  run_children(
      1, 1, [&](size_t) { return job; }, [&](size_t, ChildResult result) { only = std::move(result); });
  return only;
}

}  // namespace uroce::cli
