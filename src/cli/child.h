// Runs commands to their end, under a time limit, and keeps what they printed.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace uroce::cli {

struct ChildResult {
  enum class End : uint8_t { kExited, kSignalled, kTimedOut };
  End end;
  int code;            // The exit status, or the signal.
  std::string output;  // Standard output and error together; of more than 1 MiB, the end.
  std::chrono::duration<double> time;

  bool passed() const { return end == End::kExited && code == 0; }
  // "pass", "exit 1", "SIGSEGV" or "timeout".
  std::string verdict() const;
};

// We were told to stop. The command is ended by then.
struct Interrupted {
  int signal;
};

struct Job {
  std::vector<std::string> command;
  std::map<std::string, std::string> environment;  // It is laid over ours.
  std::chrono::duration<double> limit;
  std::function<void()> prepare;  // If there is one, it runs in the child first, and may throw.
};

// The command gets no input, and whatever it leaves running in its process group ends with it. Throws Interrupted.
ChildResult run_child(const Job& job);
// The same for `count` commands, with up to `at_once` running. `start` is asked for each when its turn comes.
void run_children(size_t count, size_t at_once, const std::function<Job(size_t)>& start,
                  const std::function<void(size_t, ChildResult)>& finish);

// Takes this process's place, or exits as `env` does: 126 if the command cannot run, and 127 if it is not found.
[[noreturn]] void become(std::vector<std::string> command, const std::map<std::string, std::string>& environment);

}  // namespace uroce::cli
