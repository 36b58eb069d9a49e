#include "cli/supervise.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "cli/child.h"
#include "cli/report.h"
#include "diag/explain.h"

namespace uroce::cli {
namespace {

constexpr int kFoundWanting = 3;

// Gives its status as waitpid does.
int run_in_foreground(const std::vector<std::string>& command, const std::map<std::string, std::string>& environment) {
  sigset_t watched;
  sigset_t before;
  sigemptyset(&watched);
  for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM})
    sigaddset(&watched, number);
  const auto on_child = std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &watched, &before);
  const pid_t child = checked(fork(), "fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // The one signal that we cannot pass on.
    std::signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    become(command, environment);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) != child) {
    siginfo_t info{};
    // What the terminal sends has reached the command already.
    if (sigwaitinfo(&watched, &info) > 0 && info.si_signo != SIGCHLD &&
        (info.si_code != SI_KERNEL || info.si_signo == SIGHUP))
      kill(child, info.si_signo);
  }
  return status;
}

[[noreturn]] void die_by(int signal) {
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  raise(signal);
  std::_Exit(128 + signal);
}

void check_faults(const diag::ReportMemory& report_memory, const Settings& settings) {
  for (size_t index = 0; index < settings.faults.size(); ++index) {
    if (report_memory.fired.at(index) == 0) diag::warn_of_idle_fault(settings.faults[index].text);
  }
}

bool check_traffic(const CommandReportMemory& report_memory) {
  diag::Counters total;
  report_memory.add_counters_to(total);
  if (total.of(diag::Counter::kMessagesSent) + total.of(diag::Counter::kMessagesReceived) != 0) return true;
  const uint32_t processes = report_memory.contents().processes;
  diag::print(rule::kNoTraffic, Severity::kError, diag::Origin::nowhere(), "no message moved",
              processes == 0 ? "no process opened a device"
                             : fmt::format("{} opened a device, and sent nothing through it",
                                           processes == 1 ? "1 process" : fmt::format("{} processes", processes)));
  return false;
}

std::vector<std::string_view> strict_findings(const CommandReportMemory& report_memory) {
  std::vector<std::string_view> ids;
  for (const CommandReportMemory::Finding& finding : report_memory.findings()) {
    if (finding.severity != Severity::kNote && !rule::is_answer_to_probing(*finding.rule))
      ids.push_back(finding.rule->id);
  }
  return ids;
}

}  // namespace

int supervise(const std::vector<std::string>& command, std::map<std::string, std::string> environment,
              const Settings& settings, const Verdicts& verdicts) {
  Fd report;
  if (!verdicts.report.empty()) report = open_for_writing(verdicts.report, O_TRUNC);
  diag::direct_output(settings.log, settings.quiet);
  int status = 0;
  bool wanting = false;
  {
    const CommandReportMemory report_memory;
    diag::join_report_memory(environment[variable::kReportMemory] = report_memory.path());
    status = run_in_foreground(command, environment);

    check_faults(report_memory.contents(), settings);
    wanting = verdicts.require_traffic && !check_traffic(report_memory);
    if (const auto ids = strict_findings(report_memory); settings.strict && status == 0 && !ids.empty()) {
      if (!settings.quiet)
        fmt::print(stderr, "uroce: the command succeeded, but --strict found {}\n", fmt::join(ids, ", "));
      wanting = true;
    }
    if (report) write_all(report, report_memory.report(command, settings, status), verdicts.report);
    if (!settings.report_memory.empty() && access(settings.report_memory.c_str(), W_OK) == 0)
      report_memory.add_to(diag::map_report_memory(settings.report_memory));
  }
  if (WIFSIGNALED(status)) die_by(WTERMSIG(status));
  return status == 0 && wanting ? kFoundWanting : WEXITSTATUS(status);
}

}  // namespace uroce::cli
