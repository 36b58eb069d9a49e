#include <fmt/core.h>

#include <csignal>

#include "base/words.h"
#include "cli/child.h"
#include "cli/commands.h"
#include "cli/manual.h"

namespace {

// The program starts after `--`, or at the first word that is neither an option of ours nor its value.
// The parser never sees it, so none of its words can be taken for ours.
std::vector<std::string> cut_off_program(const CLI::App& command, std::vector<std::string>& words) {
  auto start = words.begin() + 1;
  while (start != words.end() && start->starts_with('-') && *start != "--") {
    const CLI::Option* option = command.get_option_no_throw(*start++);
    if (option != nullptr && option->get_items_expected_min() > 0 && start != words.end()) ++start;
  }
  std::vector<std::string> program{start != words.end() && *start == "--" ? start + 1 : start, words.end()};
  words.erase(start, words.end());
  return program;
}

int run_command(std::vector<std::string> words) {
  CLI::App app{"A software RDMA NIC: gives any libibverbs program a device, with no hardware and no root.", "uroce"};
  app.set_version_flag("--version", "uroce " UROCE_VERSION);
  std::vector<std::string> program;
  uroce::cli::add_run(app, program);
  uroce::cli::add_env(app);
  uroce::cli::add_matrix(app, program);
  uroce::cli::add_sweep(app, program);
  uroce::cli::add_profile(app);
  uroce::cli::add_explain(app);
  uroce::cli::add_top(app);
  uroce::cli::add_stat(app);
  uroce::cli::add_inject(app);
  uroce::cli::add_doctor(app);
  uroce::cli::add_manual(app);
  app.require_subcommand(0, 1);
  if (words.empty()) {
    fmt::print(stderr, "{}", app.help());
    return uroce::cli::kOwnError;
  }
  if (words.front() == "run" || words.front() == "matrix" || words.front() == "sweep")
    program = cut_off_program(*app.get_subcommand(words.front()), words);
  try {
    app.parse(std::vector<std::string>{words.rbegin(), words.rend()});
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::RuntimeError& failure) {
    return failure.get_exit_code();
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  return run_command({argv + 1, argv + argc});
} catch (const uroce::cli::Interrupted& interruption) {
  std::signal(interruption.signal, SIG_DFL);
  return std::raise(interruption.signal);
} catch (const std::exception& error) {
  std::fprintf(stderr, "uroce: %s\n", uroce::printable(error.what()).c_str());
  return uroce::cli::kOwnError;
}
