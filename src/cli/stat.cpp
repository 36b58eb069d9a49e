// uroce stat
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <thread>

#include "cli/commands.h"
#include "cli/overview.h"

namespace uroce::cli {

void add_stat(CLI::App& app) {
  CLI::App* stat = app.add_subcommand("stat", "Show the running processes, their QPs, queues and counters");
  CLI::Option* json = stat->add_flag("--json")->description("Print JSON");
  stat->footer("Example:\n  uroce stat --json | jq '.processes[].qps[].state'");
  stat->callback([json] {
    Overview overview = take_overview();
    if (!overview.at("processes").empty()) {
      std::this_thread::sleep_for(std::chrono::milliseconds{200});
      const Overview before = std::exchange(overview, take_overview());
      add_rates(overview, before);
    }
    if (json->count() != 0) return fmt::print("{}\n", overview.dump(2));
    fmt::print("{}\n", fmt::join(lines_of(overview), "\n"));
  });
}

}  // namespace uroce::cli
