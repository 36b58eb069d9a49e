#include "cli/report.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

namespace uroce::cli {

std::vector<CommandReportMemory::Finding> CommandReportMemory::findings() const {
  std::vector<Finding> found;
  for (size_t index = 0; index < rule::kCatalogue.size(); ++index) {
    for (size_t severity = 0; severity < kSeverities; ++severity) {
      for (const bool allowed : {false, true}) {
        const diag::ReportMemory::Finding& record = contents().findings[index][severity][allowed ? 1 : 0];
        if (record.count != 0)
          found.push_back({rule::kCatalogue[index], static_cast<Severity>(severity), allowed, &record});
      }
    }
  }
  std::ranges::sort(found, {}, [](const Finding& finding) { return finding.record->order.load(); });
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
  for (const auto& [rule, severity, allowed, record] : findings()) {
    diag::ReportMemory::Finding& theirs = outer.finding(*rule, severity, allowed);
    if (theirs.claim(outer)) {
      std::tie(theirs.message, theirs.site, theirs.fix, theirs.allowed_by) =
          std::tie(record->message, record->site, record->fix, record->allowed_by);
    }
    theirs.count += record->count;
  }
  const diag::ReportMemory& ours = contents();
  for (size_t index = 0; index < std::min<size_t>(ours.calls_made, ours.calls.size()); ++index) {
    if (const uint32_t place = outer.calls_made++; place < outer.calls.size()) outer.calls[place] = ours.calls[index];
  }
  if (int none = 0; ours.crash.signal != 0 && outer.crash.signal.compare_exchange_strong(none, ours.crash.signal))
    std::tie(outer.crash.places, outer.crash.backtrace) = std::tie(ours.crash.places, ours.crash.backtrace);
  ours.suppressions.for_each([&](const auto& entry) { outer.suppressions.add(entry); });
  if (!outer.wants.trace) return;
  ours.trace.processes.for_each([&](const auto& process) { outer.trace.processes.add(process); });
  ours.trace.events.for_each([&](diag::TraceEvent event) {
    const auto* detail = ours.trace.details.find(event.detail);
    event.detail = detail != nullptr ? outer.trace.details.add(*detail) : 0;
    outer.trace.events.add(event);
  });
}

CommandReportMemory::Traffic CommandReportMemory::traffic() const {
  using enum diag::Counter;
  diag::Counters total;
  add_counters_to(total);
  return {std::max(total.of(kMessagesSent), total.of(kMessagesReceived)),
          std::max(total.of(kBytesSent) + total.of(kBytesFetched), total.of(kBytesReceived) + total.of(kBytesServed))};
}

std::string CommandReportMemory::last_freedoms() const {
  std::multimap<Instant, std::string> lines;
  for (size_t kind = 0; kind < diag::kFreedomNames.size(); ++kind) {
    contents().freedoms.at(kind).for_each([&](const diag::FreedomTaken& taken) {
      lines.emplace(taken.time,
                    fmt::format("{}: {} (process {})", diag::kFreedomNames.at(kind), taken.what.view(), taken.process));
    });
  }
  std::string text = lines.empty() ? "  none\n" : "";
  for (const auto& [time, line] : lines) {
    const std::chrono::duration<double, std::milli> before_last = lines.rbegin()->first - time;
    text += fmt::format("  {:10.3f} ms  {}\n", 0 - before_last.count(), printable(line));
  }
  return text;
}

std::string CommandReportMemory::suppressions() const {
  std::set<std::string_view> entries;
  contents().suppressions.for_each([&](const auto& entry) { entries.insert(entry.view()); });
  std::string text;
  for (const std::string_view entry : entries) text += entry;
  return text;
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
  for (const auto& [rule, severity, allowed, record] : findings()) {
    // The process that was to write these may have been killed first.
    const std::string_view message = record->message.view();
    const std::string_view fix = record->fix.view();
    report["findings"].push_back({{"rule", rule->id},
                                  {"severity", name_of(severity)},
                                  {"count", record->count.load()},
                                  {"message", message.empty() ? rule->summary : message},
                                  {"site", record->site.view()},
                                  {"fix", fix.empty() ? rule->fix : fix},
                                  {"allowed", allowed},
                                  {"allowed_by", allowed ? Json(record->allowed_by.view()) : Json()}});
  }
  for (size_t kind = 0; settings.chaos && kind < diag::kFreedomNames.size(); ++kind)
    report["freedoms"][std::string{diag::kFreedomNames.at(kind)}] = report_memory.freedoms.at(kind).last();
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
