#pragma once

#include <CLI/CLI.hpp>

namespace uroce::cli {

// Adds examples to the help, and a hidden command that prints all of the help as a man page.
void add_manual(CLI::App& app);

}  // namespace uroce::cli
