// A command's report memory, as its launcher keeps and reads it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "diag/report_memory.h"
#include "profile/settings.h"

namespace uroce::cli {

class CommandReportMemory : Immovable {
 public:
  CommandReportMemory() { std::tie(memory_, name_) = diag::make_report_memory(); }

  const std::string& name() const { return name_; }
  diag::ReportMemory& contents() const { return *memory_; }

  struct Finding {
    const Rule* rule;
    Severity severity;
    bool allowed;
    const diag::ReportMemory::Finding* record;
  };
  // In the order in which each was first made.
  std::vector<Finding> findings() const;
  struct Traffic {
    uint64_t messages;
    uint64_t bytes;
  };
  // The command may have held only one end, so this is what left or what came, whichever is more.
  Traffic traffic() const;
  // The entries that its findings need, each once.
  std::string suppressions() const;
  // What --chaos did last, a line for each, with the newest at the end.
  std::string last_freedoms() const;
  // For a command that itself runs under a launcher.
  void add_to(diag::ReportMemory& outer) const;

  // `status` is as waitpid gives it.
  std::string report(const std::vector<std::string>& command, const Settings& settings, int status) const;

 private:
  void add_counters_to(diag::Counters& total) const;

  diag::AttachedReportMemory memory_;
  std::string name_;
};

}  // namespace uroce::cli
