#include "cli/trial.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "cli/namespaces.h"

namespace uroce::cli {

void add_trial_options(CLI::App& command, TrialOptions& options) {
  command.add_flag("--require-traffic", options.require_traffic,
                   "Fail a command that succeeds if no message has moved");
  const auto store_size = [&options](const std::string& text) {
    const auto size = parse_size(text);
    if (!size) throw CLI::ValidationError("--min-bytes", "takes a size such as 65536, 64K or 8M, not '" + text + "'");
    options.min_bytes = *size;
    options.require_traffic = true;
  };
  command.add_option_function<std::string>("--min-bytes", store_size, "Or if fewer bytes than this have")
      ->type_name("SIZE")
      ->take_last();
  command.add_flag("--isolate", options.isolate, "Give the command peers and librdmacm ports of its own");
  command.add_flag("--isolate-network", options.isolate_network,
                   "Give it a network of its own, with only loopback, so that its TCP ports are its own too");
}

void add_jobs_option(CLI::App& command, TrialOptions& options) {
  command.add_option("--jobs", options.jobs, "Run this many at once, each with --isolate (default: 1)")
      ->type_name("N")
      ->check(CLI::Range(1, 256).description(""));
}

void check_trial_options(const TrialOptions& options, const Settings& settings) {
  if ((options.isolates() || options.isolate_network) && !settings.wire.netdev.empty())
    throw SettingError(
        "--isolate, --isolate-network and --jobs keep a command to itself, so they cannot go with --netdev");
  if (options.jobs > 1 && !settings.wire.capture.empty())
    throw SettingError("runs at once would mix their packets in one capture; leave out --jobs or --pcap");
}

Trial::Trial(const TrialOptions& options, std::map<std::string, std::string> environment)
    : options_(options), environment_(std::move(environment)) {
  environment_[variable::kReportMemory] = memory_.name();
  if (options.isolates()) environment_[shm::kIsolationVariable] = isolation_.emplace().variable();
}

Job Trial::job(const Words& command, std::chrono::duration<double> limit) const {
  return {command, environment_, limit, options_.isolate_network ? enter_private_network : nullptr};
}

std::string Trial::missing_traffic() const {
  const auto [messages, bytes] = memory_.traffic();
  const uint32_t processes = memory_.contents().processes;
  const std::string who = processes == 1 ? "1 process" : fmt::format("{} processes", processes);
  if (!options_.needs_traffic() || (messages != 0 && bytes >= options_.min_bytes)) return {};
  if (messages != 0)
    return fmt::format("{} moved {} bytes in {} messages, and --min-bytes is {}", who, bytes, messages,
                       options_.min_bytes);
  return processes == 0 ? "no process opened a device" : who + " opened a device, and sent nothing through it";
}

Words Trial::strict_findings() const {
  Words ids;
  for (const CommandReportMemory::Finding& finding : memory_.findings()) {
    if (!finding.allowed && finding.severity != Severity::kNote && !rule::is_answer_to_probing(*finding.rule))
      ids.emplace_back(finding.rule->id);
  }
  return ids;
}

}  // namespace uroce::cli
