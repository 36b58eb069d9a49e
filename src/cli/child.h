// Runs a command to its end, under a time limit, and keeps what it printed.
#pragma once

#include <chrono>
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

// `environment` is laid over ours. The command gets no input, and whatever it leaves running in its process group
// ends with it. Throws Interrupted.
ChildResult run_child(const std::vector<std::string>& command, const std::map<std::string, std::string>& environment,
                      std::chrono::duration<double> limit);

// Takes this process's place, or exits as `env` does: 126 if the command cannot run, and 127 if it is not found.
[[noreturn]] void become(std::vector<std::string> command, const std::map<std::string, std::string>& environment);

}  // namespace uroce::cli
