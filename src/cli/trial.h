// One run of a command under a launcher: what it is given, and what is asked of it besides success.
#pragma once

#include <optional>

#include "cli/child.h"
#include "cli/environment.h"
#include "cli/report.h"
#include "shm/isolation.h"

namespace uroce::cli {

struct TrialOptions {
  bool require_traffic = false;
  uint64_t min_bytes = 0;
  bool isolate = false;
  bool isolate_network = false;
  size_t jobs = 1;

  bool needs_traffic() const { return require_traffic || min_bytes != 0; }
  bool isolates() const { return isolate || jobs > 1; }
};

void add_trial_options(CLI::App& command, TrialOptions& options);
void add_jobs_option(CLI::App& command, TrialOptions& options);
// Throws SettingError if the two cannot go together.
void check_trial_options(const TrialOptions& options, const Settings& settings);

class Trial : Immovable {
 public:
  Trial(const TrialOptions& options, std::map<std::string, std::string> environment);

  const CommandReportMemory& memory() const { return memory_; }
  std::map<std::string, std::string>& environment() { return environment_; }
  Job job(const Words& command, std::chrono::duration<double> limit) const;

  // Once it has ended. Each is empty if there is nothing to say.

  // Also if no traffic was required.
  bool has_no_traffic() const { return memory_.traffic().messages == 0; }
  // What moved, if that is less than was required.
  std::string missing_traffic() const;
  // The ids of the rules that fail --strict.
  Words strict_findings() const;

 private:
  const TrialOptions& options_;
  std::map<std::string, std::string> environment_;
  CommandReportMemory memory_;
  std::optional<shm::IsolationLease> isolation_;
};

}  // namespace uroce::cli
