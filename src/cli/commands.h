#pragma once

#include <CLI/CLI.hpp>

namespace uroce::cli {

// Of uroce's own errors, apart from any status that the program could give.
inline constexpr int kOwnError = 125;

// `program` is what followed `--`.
void add_run(CLI::App& app, const std::vector<std::string>& program);
void add_matrix(CLI::App& app, const std::vector<std::string>& program);
void add_sweep(CLI::App& app, const std::vector<std::string>& program);
void add_env(CLI::App& app);
void add_profile(CLI::App& app);
void add_explain(CLI::App& app);
void add_stat(CLI::App& app);
void add_top(CLI::App& app);
void add_inject(CLI::App& app);
void add_doctor(CLI::App& app);

}  // namespace uroce::cli
