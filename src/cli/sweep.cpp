// uroce sweep
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <regex>

#include "cli/child.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/preloading.h"
#include "cli/report.h"

namespace uroce::cli {
namespace {

struct SweepOptions {
  DeviceOptions device;
  std::optional<double> seconds;
  std::string error = "ENOMEM";
};

enum class Ending : uint8_t { kCrashed, kHung, kNotReached, kHandled };
constexpr std::array kEndings{"crashed", "hung", "not reached", "handled"};

struct Trial {
  std::string function;
  std::string description;
  std::string fault;
  Ending ending{};
  std::string verdict;
};

// A shell reports its child's signal as 128 and the number.
bool has_crashed(const ChildResult& result) {
  const int signal = result.end == ChildResult::End::kSignalled ? result.code : result.code - 128;
  constexpr std::array kCrashes{SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
  return std::ranges::find(kCrashes, signal) != kCrashes.end();
}

std::vector<Trial> trials_from(const diag::ReportMemory& report_memory, const std::string& error) {
  if (report_memory.calls_made > report_memory.calls.size())
    fmt::print(stderr, "uroce: only the first {} call sites are swept\n", report_memory.calls.size());
  std::vector<Trial> trials;
  for (const auto& call :
       std::span{report_memory.calls}.first(std::min<size_t>(report_memory.calls_made, report_memory.calls.size()))) {
    const std::string_view site = call.site.view();
    const std::string fault =
        fmt::format("call:name={}{}{},nth=1,errno={}", call.name.view(), site.empty() ? "" : ",site=", site, error);
    if (std::ranges::find(trials, fault, &Trial::fault) == trials.end())
      trials.push_back({std::string{call.name.view()}, std::string{call.description.view()}, fault});
  }
  return trials;
}

void run_trial(Trial& trial, const Words& program, std::map<std::string, std::string> environment,
               std::chrono::duration<double> limit) {
  const CommandReportMemory report_memory;
  environment[variable::kReportMemory] = report_memory.path();
  environment[variable::kFault] = trial.fault + ";" + environment[variable::kFault];
  const ChildResult result = run_child(program, environment, limit);
  trial.verdict = result.verdict();
  trial.ending = has_crashed(result) ? Ending::kCrashed : Ending::kHandled;
  if (result.end == ChildResult::End::kTimedOut) trial.ending = Ending::kHung;
  if (report_memory.contents().fired.front() == 0 && trial.ending == Ending::kHandled)
    trial.ending = Ending::kNotReached;
}

// Our own options, less those that only a sweep has.
std::string repeating_command(const Trial& trial, const Words& options, const Words& program) {
  Words words{"uroce", "run", "--fault", trial.fault};
  words.insert(words.end(), options.begin(), options.end());
  words.emplace_back("--");
  words.insert(words.end(), program.begin(), program.end());
  std::ranges::transform(words, words.begin(), shell_word);
  return fmt::to_string(fmt::join(words, " "));
}

Words device_words(const CLI::App& command) {
  Words words;
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_name();
    if (name == "--timeout" || name == "--errno") continue;
    for (const std::string& value : option->results()) {
      words.push_back(name);
      if (option->get_items_expected_min() > 0) words.push_back(value);
    }
  }
  return words;
}

bool sweep(const Words& program, const SweepOptions& options, const Words& own_words) {
  if (program.empty()) throw SettingError("sweep needs a program, as in: uroce sweep -- ./server-test");
  fault::parse_faults("call:name=ibv_alloc_pd,errno=" + options.error);
  std::map<std::string, std::string> environment = environment_for(options.device);
  note_if_preloading_fails(program.front());
  const CommandReportMemory census;
  census.contents().wants_calls = true;
  environment[variable::kReportMemory] = census.path();
  const ChildResult first =
      run_child(program, environment, std::chrono::duration<double>{options.seconds.value_or(600)});
  if (!first.passed())
    throw SettingError(fmt::format("the command fails with no fault ({}):\n{}", first.verdict(), first.output));
  std::vector<Trial> trials = trials_from(census.contents(), options.error);
  if (trials.empty()) throw SettingError("the command made no verbs or librdmacm call");

  const std::chrono::duration<double> limit{options.seconds.value_or(3 * first.time.count() + 5)};
  const bool live = isatty(STDERR_FILENO) != 0;
  for (size_t index = 0; index < trials.size(); ++index) {
    fmt::print(stderr, "{}[{}/{}] {}{}", live ? "\r\033[K" : "", index + 1, trials.size(), trials[index].function,
               live ? "" : "\n");
    run_trial(trials[index], program, environment, limit);
  }
  if (live) fmt::print(stderr, "\r\033[K");

  std::ranges::stable_sort(trials, {}, &Trial::ending);
  std::array<size_t, kEndings.size()> counts{};
  for (const Trial& trial : trials) {
    ++counts.at(static_cast<size_t>(trial.ending));
    fmt::print("{}: {} at {} ({})\n  {}\n", kEndings.at(static_cast<size_t>(trial.ending)), trial.function,
               trial.description, trial.verdict, repeating_command(trial, own_words, program));
  }
  const auto [crashed, hung, not_reached, handled] = counts;
  fmt::print("{} call sites: {} handled, {} crashed, {} hung, {} not reached\n", trials.size(), handled, crashed, hung,
             not_reached);
  return crashed + hung == 0;
}

}  // namespace

void add_sweep(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<SweepOptions>();
  CLI::App* command =
      app.add_subcommand("sweep", "Fail each of a program's calls in turn; exit 1 if it crashes or hangs");
  command
      ->add_option("--timeout", options->seconds, "A longer run has hung (default: 5 more than three times the first)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9).description(""));
  command->add_option("--errno", options->error, "What the calls fail with (default: ENOMEM)")->type_name("NAME");
  add_device_options(*command, options->device);
  command->footer("Example:\n  uroce sweep -- ./connection-test");
  command->callback([options, command, &program] {
    if (!sweep(program, *options, device_words(*command))) throw CLI::RuntimeError{1};
  });
}

}  // namespace uroce::cli
