#pragma once

#include <map>
#include <string>
#include <vector>

namespace uroce::cli {

// Runs a command in our process group, passes on the signals that reach only us, and gives its status as waitpid does.
int run_in_foreground(const std::vector<std::string>& command, const std::map<std::string, std::string>& environment);

[[noreturn]] void die_by(int signal);

}  // namespace uroce::cli
