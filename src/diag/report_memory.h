// What all the processes of one command have found and moved. It is a file that each maps and writes in place, so
// nothing is lost when one crashes. The launcher makes it, and reads it at the end. All zeros is an empty one.
#pragma once

#include <string>

#include "diag/counters.h"
#include "diag/rules.h"

namespace uroce::diag {

template <size_t kCapacity>
struct StoredText {
  std::array<char, kCapacity> bytes;

  void assign(std::string_view text) { bytes[text.copy(bytes.data(), kCapacity - 1)] = '\0'; }
  std::string_view view() const { return {bytes.data(), strnlen(bytes.data(), kCapacity)}; }
};

inline constexpr size_t kMostFaults = 64;

struct ReportMemory {
  struct Finding {
    std::atomic<uint64_t> count;
    uint32_t order;
    StoredText<1024> message;  // Of the first.
    StoredText<384> site;
  };
  struct Call {
    StoredText<32> name;
    StoredText<96> site;
    StoredText<384> description;
  };

  uint64_t layout;
  bool wants_calls;  // For a sweep.
  std::atomic<uint32_t> processes;
  std::atomic<uint32_t> findings_made;
  std::atomic<uint32_t> calls_made;
  std::atomic<uint32_t> counters_taken;
  std::array<std::atomic<uint64_t>, kMostFaults + 1> fired;  // The last is of those that came from `uroce inject`.
  std::array<std::array<Finding, kSeverities>, rule::kCatalogue.size()> findings;
  std::array<Call, 4096> calls;
  std::array<Counters, 1 << 20> counters;

  static uint64_t own_layout();
  // Counts it. Non-null if it is the first of its kind, whose text the caller fills in.
  Finding* count(const Rule& rule, Severity severity, uint64_t times = 1);
  // Null if they are used up.
  Counters* take_counters();
};

// How the name of a file of that launcher's begins.
std::string report_memory_prefix(uid_t launcher);
// Maps the file for good. Throws if it cannot be had, or is another build's or a stranger's.
ReportMemory& map_report_memory(const std::string& path);
// This process's, or null.
ReportMemory* report_memory() noexcept;
void join_report_memory(const std::string& path);

}  // namespace uroce::diag
