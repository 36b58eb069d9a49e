// What the two kinds of sweep share.
#pragma once

#include "cli/trial.h"

namespace uroce::cli {

struct SweepOptions {
  DeviceOptions device;
  TrialOptions trial;
  std::optional<double> seconds;
  std::string error = "ENOMEM";
  size_t seeds = 50;
};

// The `uroce run` that repeats one run, whose own options are `words`.
std::string repeating_command(Words words, const Words& own_words, const Words& program);
void show_progress(size_t index, size_t count, std::string_view what);
void end_progress();

// With --chaos. False if any seed fails.
bool sweep_seeds(const Words& program, const SweepOptions& options, const Words& own_words);

}  // namespace uroce::cli
