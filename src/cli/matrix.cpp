#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <fstream>

#include "base/system.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/junit.h"
#include "cli/preloading.h"
#include "profile/files.h"
#include "profile/settings.h"

namespace uroce::cli {
namespace {

struct MatrixOptions {
  DeviceOptions device;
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

TestCase run_under(const std::string& profile, std::map<std::string, std::string> environment,
                   const std::vector<std::string>& program, const MatrixOptions& options) {
  const ScratchLog log;
  const std::string users_log = std::exchange(environment[variable::kLog], log.path());
  TestCase test{profile, run_child(program, environment, std::chrono::duration<double>{options.seconds})};
  const std::string explanations = log.text();
  test.finding = first_finding(explanations);
  test.result.output += explanations;
  if (!users_log.empty()) std::ofstream{users_log, std::ios::app} << explanations;
  return test;
}

bool run_matrix(const std::vector<std::string>& program, MatrixOptions options) {
  if (program.empty()) throw SettingError("matrix needs a program, as in: uroce matrix -- make test");
  if (options.device.variables.contains(variable::kProfile))
    throw SettingError("matrix takes several profiles; use --profiles A,B");
  if (options.profiles.empty()) options.profiles = builtin_names();
  // Every mistake in the options shows before the first run.
  std::vector<std::map<std::string, std::string>> environments;
  size_t width = std::string_view{"PROFILE"}.size();
  for (const std::string& profile : options.profiles) {
    options.device.variables[variable::kProfile] = profile;
    environments.push_back(environment_for(options.device));
    width = std::max(width, profile.size());
  }
  note_if_preloading_fails(program.front());
  Fd junit;
  if (!options.junit.empty()) junit = open_for_writing(options.junit, O_TRUNC);

  std::vector<TestCase> tests;
  fmt::print("{:{}}  {:8}  {:>7}  FIRST FINDING\n", "PROFILE", width, "RESULT", "TIME");
  for (const std::string& profile : options.profiles) {
    std::fflush(stdout);
    const auto& [name, result, finding] =
        tests.emplace_back(run_under(profile, environments[tests.size()], program, options));
    if (options.verbose) fmt::print(stderr, "--- {}\n{}", name, result.output);
    fmt::print("{:{}}  {:8}  {:6.1f}s  {}\n", name, width, result.verdict(), result.time.count(),
               finding.empty() ? "-" : finding);
  }
  if (junit) write_all(junit, junit_xml(fmt::to_string(fmt::join(program, " ")), tests), options.junit);
  return std::ranges::all_of(tests, [](const TestCase& test) { return test.result.passed(); });
}

}  // namespace

void add_matrix(CLI::App& app, const std::vector<std::string>& program) {
  auto options = std::make_shared<MatrixOptions>();
  CLI::App* matrix =
      app.add_subcommand("matrix", "Run a program once under each NIC's profile; exit 1 if any run fails");
  matrix->add_option("--profiles", options->profiles, "Names or files (default: all the built-in ones)")
      ->type_name("A,B")
      ->delimiter(',')
      ->allow_extra_args(false);
  matrix->add_option("--junit", options->junit, "Write JUnit XML to FILE")->type_name("FILE");
  matrix->add_option("--timeout", options->seconds, "End a run after this long (default: 600)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9).description(""));
  matrix->add_flag("--verbose", options->verbose, "Print each run's output on standard error");
  add_device_options(*matrix, options->device);
  matrix->get_option("--profile")->group("");
  matrix->footer("Example:\n  uroce matrix --profiles mlx5,mana --junit nics.xml -- make test");
  matrix->callback([options, &program] {
    if (!run_matrix(program, *options)) throw CLI::RuntimeError{1};
  });
}

}  // namespace uroce::cli
