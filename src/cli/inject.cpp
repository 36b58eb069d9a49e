// uroce inject
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>

#include "base/words.h"
#include "cli/commands.h"
#include "inspect/admin/admin_socket.h"
#include "inspect/fault/spec.h"

namespace uroce::cli {
namespace {

struct InjectOptions {
  Words faults;
  std::vector<pid_t> pids;
  std::optional<uint32_t> seed;
  bool clear = false;
};

std::string question_for(const InjectOptions& options) {
  if (options.clear) return "clear";
  const std::string faults = fmt::to_string(fmt::join(options.faults, ";"));
  const std::vector<fault::Spec> specs = fault::parse_faults(faults);
  if (specs.empty()) throw SettingError("inject needs a fault, as in: uroce inject port-down:for=1s");
  if (std::ranges::find(specs, fault::Kind::kCapsQuery, &fault::Spec::kind) != specs.end())
    throw SettingError("capabilities are read when the device opens; use `uroce run --fault caps-query`");
  const auto seed = options.seed.value_or(static_cast<uint32_t>(random_bits()));
  if (!options.seed && fault::depends_on_seed(specs))
    fmt::print(stderr, "uroce: to repeat these faults, add --seed {}\n", seed);
  return fmt::format("inject {} {}", seed, faults);
}

bool inject(const InjectOptions& options) {
  const auto wanted = [&](pid_t pid) { return std::ranges::find(options.pids, pid) != options.pids.end(); };
  const std::vector<admin::Answer> answers = options.pids.empty()
                                                 ? admin::ask_all(question_for(options))
                                                 : admin::ask_beyond_isolation(question_for(options), false, wanted);
  bool everywhere = !answers.empty();
  for (const auto& [pid, text, user] : answers) {
    fmt::print("{}: {}\n", pid, text.value_or("does not answer; it takes the fault when it runs again"));
    everywhere = everywhere && text && text->starts_with("done");
  }
  for (const pid_t pid : options.pids) {
    if (std::ranges::find(answers, pid, &admin::Answer::pid) != answers.end()) continue;
    fmt::print(stderr, "uroce: process {} has no device open, or is not of this user and network namespace\n", pid);
    everywhere = false;
  }
  if (answers.empty() && options.pids.empty())
    fmt::print(stderr, "uroce: no process of this user and network namespace has a device open\n");
  return everywhere;
}

}  // namespace

void add_inject(CLI::App& app) {
  auto options = std::make_shared<InjectOptions>();
  CLI::App* command =
      app.add_subcommand("inject", "Apply a fault to programs that are running; exit 1 if none takes it");
  CLI::Option* faults = command->add_option("SPEC", options->faults, "KIND:key=value,... as for --fault");
  command->add_option("--pid", options->pids, "Only to this process; repeatable")
      ->type_name("PID")
      ->allow_extra_args(false);
  command->add_option("--seed", options->seed, "Decides what a rate hits")->type_name("N");
  command->add_flag("--clear", options->clear, "End all faults, and bring ports up again")->excludes(faults);
  command->footer("Example:\n  uroce inject port-down:for=2s");
  command->callback([options] {
    if (!inject(*options)) throw CLI::RuntimeError{1};
  });
}

}  // namespace uroce::cli
