// uroce sweep, and its failing of each call in turn.
#include "cli/sweep.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>

#include "base/error_names.h"
#include "cli/child.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/preloading.h"
#include "diag/crashes.h"

namespace uroce::cli {
namespace {

enum class Ending : uint8_t { kCrashed, kHung, kNotReached, kHandled };
constexpr std::array kEndings{"crashed", "hung", "not reached", "handled"};

// One call that is made to fail, and what came of it.
struct FailedCall {
  std::string function;
  std::string description;
  std::string fault;
  Ending ending{};
  std::string verdict;
  std::string stack;  // Of a crash, if it is known.
};

// A shell reports its child's signal as 128 and the number.
bool has_crashed(const ChildResult& result) {
  const int signal = result.end == ChildResult::End::kSignalled ? result.code : result.code - 128;
  return std::ranges::find(diag::kCrashSignals, signal) != diag::kCrashSignals.end();
}

std::vector<FailedCall> calls_from(const diag::ReportMemory& report_memory, const std::string& error) {
  if (report_memory.calls_made > report_memory.calls.size())
    fmt::print(stderr, "uroce: only the first {} call sites are swept\n", report_memory.calls.size());
  std::vector<FailedCall> calls;
  for (const auto& call :
       std::span{report_memory.calls}.first(std::min<size_t>(report_memory.calls_made, report_memory.calls.size()))) {
    const std::string_view site = call.site.view();
    const std::string fault =
        fmt::format("call:name={}{}{},nth=1,errno={}", call.name.view(), site.empty() ? "" : ",site=", site, error);
    if (std::ranges::find(calls, fault, &FailedCall::fault) == calls.end())
      calls.push_back({std::string{call.name.view()}, std::string{call.description.view()}, fault});
  }
  return calls;
}

void judge(FailedCall& call, const diag::ReportMemory& report_memory, const ChildResult& result) {
  const diag::ReportMemory::Crash& crash = report_memory.crash;
  call.verdict =
      crash.signal != 0 && signal_name(crash.signal) != nullptr ? signal_name(crash.signal) : result.verdict();
  call.ending = crash.signal != 0 || has_crashed(result) ? Ending::kCrashed : Ending::kHandled;
  call.stack = crash.backtrace.view().empty() ? crash.places.view() : crash.backtrace.view();
  if (result.end == ChildResult::End::kTimedOut && crash.signal == 0) call.ending = Ending::kHung;
  if (report_memory.fired.front() == 0 && call.ending == Ending::kHandled) call.ending = Ending::kNotReached;
}

// Our own options, less those that only a sweep has.
Words device_words(const CLI::App& command, bool chooses_seeds) {
  constexpr auto kOfSweep = std::to_array<std::string_view>(
      {"--timeout", "--errno", "--seeds", "--jobs", "--require-traffic", "--min-bytes"});
  Words words;
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_name();
    if (std::ranges::find(kOfSweep, name) != kOfSweep.end() || (chooses_seeds && name == "--seed")) continue;
    for (const std::string& value : option->results()) {
      words.push_back(name);
      if (option->get_items_expected_min() > 0) words.push_back(value);
    }
  }
  return words;
}

// Crashes with one stack come together, and the stack follows the last of them.
void print_results(std::vector<FailedCall> calls, const Words& own_words, const Words& program) {
  std::ranges::stable_sort(calls, {}, [](const FailedCall& call) { return std::tie(call.ending, call.stack); });
  size_t stacks = 0;
  for (auto call = calls.begin(); call != calls.end(); ++call) {
    fmt::print("{}: {} at {} ({})\n  {}\n", kEndings.at(static_cast<size_t>(call->ending)), call->function,
               printable(call->description), call->verdict,
               repeating_command({"--fault", call->fault}, own_words, program));
    if (call->stack.empty() || (call + 1 != calls.end() && call[1].stack == call->stack)) continue;
    const auto sharing = std::ranges::count(calls, call->stack, &FailedCall::stack);
    fmt::print("  stack {}, of the {} above:\n{}", ++stacks,
               sharing == 1 ? "crash" : fmt::format("{} crashes", sharing), printable(call->stack));
  }
  const auto count = [&](Ending ending) { return std::ranges::count(calls, ending, &FailedCall::ending); };
  fmt::print("{} call sites: {} handled, {} crashed, {} hung, {} not reached\n", calls.size(), count(Ending::kHandled),
             count(Ending::kCrashed), count(Ending::kHung), count(Ending::kNotReached));
}

bool sweep_calls(const Words& program, const SweepOptions& options, const Words& own_words) {
  fault::parse_faults("call:name=ibv_alloc_pd,errno=" + options.error);
  const std::map<std::string, std::string> environment = environment_for(options.device);
  check_trial_options(options.trial, settings_under(environment));
  note_if_preloading_fails(program.front());
  const Trial census{options.trial, environment};
  census.memory().contents().wants.calls = true;
  const ChildResult first =
      run_child(census.job(program, std::chrono::duration<double>{options.seconds.value_or(600)}));
  if (!first.passed())
    throw SettingError(fmt::format("the command fails with no fault ({}):\n{}", first.verdict(), first.output));
  if (const std::string missing = census.missing_traffic(); !missing.empty()) {
    fmt::print("no traffic to sweep: with no fault, {}\n", missing);
    return false;
  }
  std::vector<FailedCall> calls = calls_from(census.memory().contents(), options.error);
  if (calls.empty()) throw SettingError("the command made no verbs or librdmacm call");

  // Runs at once may share the cores.
  const std::chrono::duration<double> limit{
      options.seconds.value_or(3 * first.time.count() * static_cast<double>(options.trial.jobs) + 5)};
  std::map<size_t, Trial> running;
  const auto start = [&](size_t index) {
    show_progress(index, calls.size(), calls[index].function);
    Trial& trial = running.try_emplace(index, options.trial, environment).first->second;
    trial.memory().contents().wants.crashes = true;
    trial.environment()[variable::kFault].insert(0, calls[index].fault + ";");
    return trial.job(program, limit);
  };
  run_children(calls.size(), options.trial.jobs, start, [&](size_t index, const ChildResult& result) {
    judge(calls[index], running.at(index).memory().contents(), result);
    running.erase(index);
  });
  end_progress();
  print_results(calls, own_words, program);
  return std::ranges::none_of(calls, [](const FailedCall& call) { return call.ending <= Ending::kHung; });
}

}  // namespace

std::string repeating_command(Words words, const Words& own_words, const Words& program) {
  words.insert(words.begin(), {"uroce", "run"});
  words.insert(words.end(), own_words.begin(), own_words.end());
  words.emplace_back("--");
  words.insert(words.end(), program.begin(), program.end());
  std::ranges::transform(words, words.begin(), shell_word);
  return fmt::to_string(fmt::join(words, " "));
}

void show_progress(size_t index, size_t count, std::string_view what) {
  const bool live = isatty(STDERR_FILENO) != 0;
  fmt::print(stderr, "{}[{}/{}] {}{}", live ? "\r\033[K" : "", index + 1, count, what, live ? "" : "\n");
}

void end_progress() {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\033[K");
}

void add_sweep(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<SweepOptions>();
  CLI::App* command =
      app.add_subcommand("sweep", "Fail each of a program's calls in turn, or with --chaos try many seeds");
  command
      ->add_option("--timeout", options->seconds, "A longer run has hung (default: 5 more than three times the first)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9).description(""));
  CLI::Option* error =
      command->add_option("--errno", options->error, "What the calls fail with (default: ENOMEM)")->type_name("NAME");
  CLI::Option* seeds =
      command->add_option("--seeds", options->seeds, "How many seeds --chaos tries, from --seed or 1 (default: 50)")
          ->type_name("N")
          ->check(CLI::Range(1, 1'000'000).description(""));
  add_jobs_option(*command, options->trial);
  add_trial_options(*command, options->trial);
  add_device_options(*command, options->device);
  seeds->needs(command->get_option("--chaos"));
  error->excludes(command->get_option("--chaos"));
  command->footer(
      "It exits 1 if a run crashes or hangs, or with --chaos if one fails.\nExamples:\n  uroce sweep -- "
      "./connection-test\n  uroce sweep --chaos --seeds 200 -- ./transfer-test");
  command->callback([options, command, &program] {
    if (program.empty()) throw SettingError("sweep needs a program, as in: uroce sweep -- ./server-test");
    const auto& run = options->device.chaos ? sweep_seeds : sweep_calls;
    if (!run(program, *options, device_words(*command, options->device.chaos))) throw CLI::RuntimeError{1};
  });
}

}  // namespace uroce::cli
