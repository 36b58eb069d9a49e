#include "diag/report_memory.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <list>

namespace uroce::diag {
namespace {

constinit ReportMemory* joined = nullptr;

}  // namespace

uint64_t ReportMemory::own_layout() {
  uint64_t digest = sizeof(ReportMemory);
  for (const Rule* rule : rule::kCatalogue) digest = digest * 31 + std::hash<std::string_view>{}(rule->id);
  return digest;
}

ReportMemory::Finding* ReportMemory::count(const Rule& rule, Severity severity, uint64_t times) {
  Finding& finding = findings.at(rule::position_of(rule))[static_cast<size_t>(severity)];
  if (finding.count.fetch_add(times) != 0) return nullptr;
  finding.order = findings_made++;
  return &finding;
}

Counters* ReportMemory::take_counters() {
  if (counters_taken >= counters.size()) return nullptr;
  const uint32_t index = counters_taken++;
  return index < counters.size() ? &counters[index] : nullptr;
}

std::string report_memory_prefix(uid_t launcher) { return fmt::format("uroce-report-{}-", launcher); }

ReportMemory& map_report_memory(const std::string& path) {
  const Fd file{checked(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW), path.c_str())};
  struct stat status {};
  uint64_t layout = 0;
  checked(fstat(file.get(), &status), path.c_str());
  // Once the launcher has removed it, anyone can put a file in its place. Under sudo, we are not its user.
  const bool is_launchers =
      std::filesystem::path{path}.filename().native().starts_with(report_memory_prefix(status.st_uid));
  if (status.st_uid != geteuid() && !is_launchers)
    throw std::system_error(EPERM, std::generic_category(), path + " is another user's");
  checked(pread(file.get(), &layout, sizeof layout, 0), path.c_str());
  if (status.st_size != sizeof(ReportMemory) || layout != ReportMemory::own_layout())
    throw std::system_error(EPROTO, std::generic_category(), path + " was made by another build of uroce");
  static auto* const kept = new std::list<Mapping>;  // Reachable, or LeakSanitizer would fail the program.
  const Mapping* for_good = &kept->emplace_back(Mapping::shared(file.get(), sizeof(ReportMemory)));
  madvise(for_good->data(), for_good->size(), MADV_DONTDUMP);
  return *reinterpret_cast<ReportMemory*>(for_good->data());
}

ReportMemory* report_memory() noexcept { return joined; }

void join_report_memory(const std::string& path) {
  if (joined == nullptr) joined = &map_report_memory(path);
}

}  // namespace uroce::diag
