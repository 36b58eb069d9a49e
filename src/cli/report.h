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
  CommandReportMemory();
  ~CommandReportMemory() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }
  diag::ReportMemory& contents() const { return *reinterpret_cast<diag::ReportMemory*>(mapping_.data()); }

  struct Finding {
    const Rule* rule;
    Severity severity;
    const diag::ReportMemory::Finding* record;
  };
  // In the order in which each was first made.
  std::vector<Finding> findings() const;
  void add_counters_to(diag::Counters& total) const;
  // For a command that itself runs under a launcher.
  void add_to(diag::ReportMemory& outer) const;

  // `status` is as waitpid gives it.
  std::string report(const std::vector<std::string>& command, const Settings& settings, int status) const;

 private:
  std::string path_;
  Mapping mapping_;
};

}  // namespace uroce::cli
