#include "cli/supervise.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/wait.h>

#include "cli/foreground.h"
#include "cli/timeline.h"
#include "diag/explain.h"

namespace uroce::cli {
namespace {

constexpr int kFoundWanting = 3;

Fd open_if_wanted(const std::string& path, int how) {
  if (path.empty()) return {};
  return path == "-" && how == O_APPEND ? Fd{checked(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "dup")}
                                        : open_for_writing(path, how);
}

// Says what is wrong. False if nothing is.
bool is_wanting(const Trial& trial, const Settings& settings, bool succeeded) {
  for (size_t index = 0; index < settings.faults.size(); ++index) {
    if (trial.memory().contents().fired.at(index) == 0) diag::warn_of_idle_fault(settings.faults[index].text);
  }
  const std::string missing = trial.missing_traffic();
  if (!missing.empty()) {
    diag::print(rule::kNoTraffic, Severity::kError, diag::Origin::nowhere(),
                trial.has_no_traffic() ? "no message moved" : "too little moved", missing);
  }
  const Words ids = settings.strict && succeeded ? trial.strict_findings() : Words{};
  if (!ids.empty() && !settings.explanations.quiet)
    fmt::print(stderr, "uroce: the command succeeded, but --strict found {}\n", fmt::join(ids, ", "));
  return !missing.empty() || !ids.empty();
}

}  // namespace

int supervise(const Words& command, const std::map<std::string, std::string>& environment, const Settings& settings,
              const TrialOptions& options, const Outputs& outputs) {
  const Fd report = open_if_wanted(outputs.report, O_TRUNC);
  const Fd trace = open_if_wanted(outputs.trace, O_TRUNC);
  const Fd suppressions = open_if_wanted(outputs.suppressions, O_APPEND);
  diag::Options own_explanations = settings.explanations;
  own_explanations.break_on.clear();
  diag::configure(own_explanations);

  Trial trial{options, environment};
  diag::ReportMemory& memory = trial.memory().contents();
  const diag::AttachedReportMemory outer = diag::attach_report_memory(settings.report_memory);
  if (outer) memory.wants = outer->wants;
  memory.wants.trace |= static_cast<bool>(trace);
  memory.wants.suppressions |= static_cast<bool>(suppressions);
  diag::join_report_memory(trial.memory().name());
  const int status = run_in_foreground(command, trial.environment());

  if (trace) write_timeline(memory.trace, settings.device_names, trace, outputs.trace);
  if (suppressions) write_all(suppressions, trial.memory().suppressions(), outputs.suppressions);
  const bool wanting = is_wanting(trial, settings, status == 0);
  if (settings.chaos && status != 0 && !settings.explanations.quiet) {
    fmt::print(stderr,
               "uroce: the command failed under --chaos --seed {}. The last freedoms that it took of each kind:\n{}",
               settings.seed.value_or(0), trial.memory().last_freedoms());
  }
  if (report) write_all(report, trial.memory().report(command, settings, status), outputs.report);
  if (outer) trial.memory().add_to(*outer);
  if (WIFSIGNALED(status)) die_by(WTERMSIG(status));
  return status == 0 && wanting ? kFoundWanting : WEXITSTATUS(status);
}

}  // namespace uroce::cli
