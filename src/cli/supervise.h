// Runs a command to its end in the foreground, and then says what it found.
#pragma once

#include "cli/trial.h"

namespace uroce::cli {

// Each is a path, or empty.
struct Outputs {
  std::string report;
  std::string trace;
  std::string suppressions;

  bool any() const { return !report.empty() || !trace.empty() || !suppressions.empty(); }
};

// Gives the status to exit with. If a signal ended the command, it ends us too.
int supervise(const Words& command, const std::map<std::string, std::string>& environment, const Settings& settings,
              const TrialOptions& options, const Outputs& outputs);

}  // namespace uroce::cli
