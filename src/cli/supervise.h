// Runs a command to its end in the foreground, and then says what it found.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "profile/settings.h"

namespace uroce::cli {

struct Verdicts {
  std::string report;  // A path, or empty.
  bool require_traffic = false;
};

// Gives the status to exit with. If a signal ended the command, it ends us too.
int supervise(const std::vector<std::string>& command, std::map<std::string, std::string> environment,
              const Settings& settings, const Verdicts& verdicts);

}  // namespace uroce::cli
