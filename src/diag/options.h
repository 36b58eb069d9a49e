// What the user has chosen about explanations.
#pragma once

#include <algorithm>

#include "diag/suppressions.h"

namespace uroce::diag {

struct Options {
  std::string log;  // Empty for standard error.
  bool quiet = false;
  bool backtrace = false;
  Words break_on;  // Rule ids, or "any".
  std::vector<Suppression> suppressions;
  Words device_names;

  // Whether a request must keep the whole stack that posted it.
  bool needs_stacks() const {
    return backtrace ||
           !std::ranges::all_of(suppressions, [](const Suppression& entry) { return entry.frames.empty(); });
  }
};

// Once, before the first explanation.
void configure(const Options& options);

}  // namespace uroce::diag
