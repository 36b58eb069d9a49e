#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <fstream>

#include "base/system.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/junit.h"
#include "cli/overview.h"
#include "cli/preloading.h"
#include "cli/trial.h"
#include "profile/files.h"
#include "profile/settings.h"

namespace uroce::cli {
namespace {

struct MatrixOptions {
  DeviceOptions device;
  TrialOptions trial;
  Words profiles;
  std::string junit;
  double seconds = 600;
  bool verbose = false;
};

class ScratchLog : Immovable {
 public:
  ScratchLog() { Fd{checked(mkstemp(path_.data()), path_.c_str())}; }
  ~ScratchLog() { unlink(path_.c_str()); }
  const std::string& path() const { return path_; }
  std::string text() const {
    std::ifstream file{path_};
    return {std::istreambuf_iterator<char>{file}, {}};
  }

 private:
  std::string path_ = std::filesystem::absolute(std::filesystem::temp_directory_path() / "uroce-matrix-XXXXXX");
};

// An error says more than a warning that came before it.
std::string first_finding(std::string_view log) {
  constexpr std::string_view kPrefix = "uroce: ";
  for (const char* start : {"uroce: error[", "uroce: warning["}) {
    const size_t at = log.find(start);
    if (at != std::string_view::npos)
      return std::string{log.substr(at, log.find('\n', at) - at).substr(kPrefix.size())};
  }
  return {};
}

class ProfileRun : public Trial {
 public:
  ProfileRun(const TrialOptions& options, const std::map<std::string, std::string>& variables)
      : Trial(options, variables), settings_(settings_under(variables)) {
    environment()[variable::kLog] = log_.path();
  }

  TestCase judge(const std::string& profile, ChildResult result) const {
    const std::string explanations = log_.text();
    if (!settings_.explanations.log.empty()) std::ofstream{settings_.explanations.log, std::ios::app} << explanations;
    result.output += explanations;
    const uint64_t bytes = memory().traffic().bytes;
    TestCase test{profile, std::move(result), first_finding(explanations),
                  has_no_traffic() ? "no traffic" : fmt::format("{}B", scaled(static_cast<double>(bytes))),
                  has_no_traffic()};
    if (const Words ids = strict_findings(); settings_.strict && !ids.empty())
      test.objection = fmt::format("--strict found {}", fmt::join(ids, ", "));
    if (const std::string missing = missing_traffic(); !missing.empty())
      test.objection = fmt::format("{}: {}", has_no_traffic() ? "no traffic" : "too little traffic", missing);
    return test;
  }

 private:
  Settings settings_;
  ScratchLog log_;
};

void print_row(const TestCase& test, size_t width, bool verbose) {
  if (verbose) fmt::print(stderr, "--- {}\n{}", test.name, test.result.output);
  const std::string& remark = test.finding.empty() && test.result.passed() ? test.objection : test.finding;
  fmt::print("{:{}}  {:8}  {:6.1f}s  {:10}  {}\n", printable(test.name), width, test.verdict(),
             test.result.time.count(), test.traffic, remark.empty() ? "-" : remark);
  std::fflush(stdout);
}

bool run_matrix(const std::vector<std::string>& program, MatrixOptions options) {
  if (program.empty()) throw SettingError("matrix needs a program, as in: uroce matrix -- make test");
  if (options.device.variables.contains(variable::kProfile))
    throw SettingError("matrix takes several profiles; use --profiles A,B");
  if (options.profiles.empty()) {
    options.profiles = builtin_names();
    std::erase(options.profiles, "efa");  // It has no RC, which nearly every program needs.
  }
  // Every mistake in the options shows before the first run.
  std::vector<std::map<std::string, std::string>> environments;
  size_t width = std::string_view{"PROFILE"}.size();
  for (const std::string& profile : options.profiles) {
    options.device.variables[variable::kProfile] = profile;
    environments.push_back(environment_for(options.device));
    check_trial_options(options.trial, settings_under(environments.back()));
    width = std::max(width, profile.size());
  }
  note_if_preloading_fails(program.front());
  Fd junit;
  if (!options.junit.empty()) junit = open_for_writing(options.junit, O_TRUNC);

  fmt::print("{:{}}  {:8}  {:>7}  {:10}  FIRST FINDING\n", "PROFILE", width, "RESULT", "TIME", "TRAFFIC");
  std::fflush(stdout);
  std::vector<TestCase> tests(options.profiles.size());
  std::map<size_t, ProfileRun> running;
  size_t printed = 0;
  const auto start = [&](size_t index) {
    const ProfileRun& run = running.try_emplace(index, options.trial, environments[index]).first->second;
    return run.job(program, std::chrono::duration<double>{options.seconds});
  };
  run_children(tests.size(), options.trial.jobs, start, [&](size_t index, ChildResult result) {
    tests[index] = running.at(index).judge(options.profiles[index], std::move(result));
    running.erase(index);
    while (printed < tests.size() && !tests[printed].traffic.empty())
      print_row(tests[printed++], width, options.verbose);
  });
  if (junit) write_all(junit, junit_xml(fmt::to_string(fmt::join(program, " ")), tests), options.junit);
  return std::ranges::all_of(tests, &TestCase::passed);
}

}  // namespace

void add_matrix(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<MatrixOptions>();
  CLI::App* matrix =
      app.add_subcommand("matrix", "Run a program once under each NIC's profile; exit 1 if any run fails");
  matrix->add_option("--profiles", options->profiles, "Names or files (default: all the built-in ones but efa)")
      ->type_name("A,B")
      ->delimiter(',')
      ->allow_extra_args(false);
  matrix->add_option("--junit", options->junit, "Write JUnit XML to FILE")->type_name("FILE");
  matrix->add_option("--timeout", options->seconds, "End a run after this long (default: 600)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9).description(""));
  matrix->add_flag("--verbose", options->verbose, "Print each run's output on standard error");
  add_jobs_option(*matrix, options->trial);
  add_trial_options(*matrix, options->trial);
  add_device_options(*matrix, options->device);
  matrix->get_option("--profile")->group("");
  matrix->footer("Example:\n  uroce matrix --profiles mlx5,mana --junit nics.xml -- make test");
  matrix->callback([options, &program] {
    if (!run_matrix(program, *options)) throw CLI::RuntimeError{1};
  });
}

}  // namespace uroce::cli
