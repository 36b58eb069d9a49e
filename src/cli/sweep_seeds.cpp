// uroce sweep --chaos
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/preloading.h"
#include "cli/sweep.h"

namespace uroce::cli {
namespace {

using Seconds = std::chrono::duration<double>;

// Empty if it passed.
std::string objection_to(const Trial& trial, const ChildResult& result, bool is_strict) {
  if (!result.passed()) return result.verdict();
  if (const Words ids = is_strict ? trial.strict_findings() : Words{}; !ids.empty())
    return fmt::format("--strict found {}", fmt::join(ids, ", "));
  return trial.missing_traffic();
}

}  // namespace

bool sweep_seeds(const Words& program, const SweepOptions& options, const Words& own_words) {
  DeviceOptions device = options.device;
  device.variables.try_emplace(variable::kSeed, "1");
  const std::map<std::string, std::string> environment = environment_for(device);
  const Settings settings = settings_under(environment);
  check_trial_options(options.trial, settings);
  note_if_preloading_fails(program.front());

  const auto seed_of = [&](size_t index) { return std::to_string(settings.seed.value_or(0) + index); };
  std::optional<Seconds> longest_pass;
  std::map<size_t, Trial> running;
  std::map<size_t, std::string> failures;
  const auto start = [&](size_t index) {
    show_progress(index, options.seeds, "seed " + seed_of(index));
    Trial& trial = running.try_emplace(index, options.trial, environment).first->second;
    trial.environment()[variable::kSeed] = seed_of(index);
    return trial.job(program, Seconds{options.seconds.value_or(longest_pass ? 3 * longest_pass->count() + 5 : 600)});
  };
  run_children(options.seeds, options.trial.jobs, start, [&](size_t index, const ChildResult& result) {
    const auto finished = running.extract(index);
    const std::string objection = objection_to(finished.mapped(), result, settings.strict);
    if (result.passed()) longest_pass = std::max(longest_pass.value_or(Seconds{}), result.time);
    if (objection.empty()) return;
    failures[index] = fmt::format("seed {} failed ({})\n  {}\n{}", seed_of(index), objection,
                                  repeating_command({"--seed", seed_of(index)}, own_words, program),
                                  finished.mapped().memory().last_freedoms());
  });
  end_progress();
  for (const auto& [index, text] : failures) fmt::print("{}", text);
  fmt::print("{} seeds: {} passed, {} failed\n", options.seeds, options.seeds - failures.size(), failures.size());
  return failures.empty();
}

}  // namespace uroce::cli
