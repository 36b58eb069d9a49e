#include "cli/report.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>

namespace uroce::cli {

CommandReportMemory::CommandReportMemory()
    : path_(std::filesystem::absolute(std::filesystem::temp_directory_path() /
                                      (diag::report_memory_prefix(geteuid()) + "XXXXXX"))) {
  const Fd file{checked(mkostemp(path_.data(), O_CLOEXEC), "a report needs a file in a writable TMPDIR")};
  try {
    set_file_size(file, sizeof(diag::ReportMemory));
    mapping_ = Mapping::shared(file.get(), sizeof(diag::ReportMemory));
  } catch (...) {
    unlink(path_.c_str());
    throw;
  }
  contents().layout = diag::ReportMemory::own_layout();
}

std::vector<CommandReportMemory::Finding> CommandReportMemory::findings() const {
  std::vector<Finding> found;
  for (size_t index = 0; index < rule::kCatalogue.size(); ++index) {
    for (size_t severity = 0; severity < kSeverities; ++severity) {
      const diag::ReportMemory::Finding& record = contents().findings[index][severity];
      if (record.count != 0) found.push_back({rule::kCatalogue[index], static_cast<Severity>(severity), &record});
    }
  }
  std::ranges::sort(found, {}, [](const Finding& finding) { return finding.record->order; });
  return found;
}

void CommandReportMemory::add_counters_to(diag::Counters& total) const {
  const diag::ReportMemory& report_memory = contents();
  for (size_t index = 0; index < std::min<size_t>(report_memory.counters_taken, report_memory.counters.size()); ++index)
    total.add(report_memory.counters[index]);
}

void CommandReportMemory::add_to(diag::ReportMemory& outer) const {
  outer.processes += contents().processes;
  outer.fired.back() += std::accumulate(contents().fired.begin(), contents().fired.end(), uint64_t{0});
  if (diag::Counters* counters = outer.take_counters()) add_counters_to(*counters);
  for (const auto& [rule, severity, record] : findings()) {
    if (diag::ReportMemory::Finding* first = outer.count(*rule, severity, record->count)) {
      first->message = record->message;
      first->site = record->site;
    }
  }
}

std::string CommandReportMemory::report(const std::vector<std::string>& command, const Settings& settings,
                                        int status) const {
  using Json = nlohmann::ordered_json;
  const diag::ReportMemory& report_memory = contents();
  Json report{{"format", 1},
              {"version", UROCE_VERSION},
              {"command", command},
              {"profile", settings.profile.name},
              {"exit_status", WIFEXITED(status) ? Json(WEXITSTATUS(status)) : Json()},
              {"signal", WIFSIGNALED(status) ? Json(WTERMSIG(status)) : Json()},
              {"processes", report_memory.processes.load()},
              {"seed", settings.seed ? Json(*settings.seed) : Json()},
              {"faults", Json::array()},
              {"findings", Json::array()}};
  for (size_t index = 0; index < settings.faults.size(); ++index)
    report["faults"].push_back(
        {{"fault", settings.faults[index].text}, {"fired", report_memory.fired.at(index).load()}});
  for (const auto& [rule, severity, record] : findings()) {
    report["findings"].push_back({{"rule", rule->id},
                                  {"severity", name_of(severity)},
                                  {"count", record->count.load()},
                                  {"message", record->message.view()},
                                  {"site", record->site.view()},
                                  {"fix", rule->fix}});
  }
  diag::Counters total;
  add_counters_to(total);
  for (size_t index = 0; index < diag::kCounterNames.size(); ++index) {
    if (!diag::kCounterNames[index].empty())
      report["counters"][std::string{diag::kCounterNames[index]}] = total.of(static_cast<diag::Counter>(index));
  }
  report["counters"]["faults_injected"] =
      std::accumulate(report_memory.fired.begin(), report_memory.fired.end(), uint64_t{0});
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace uroce::cli
