// What all the processes of one command have found and moved. Each maps it and writes in place, so nothing is lost
// when one crashes. The launcher makes it, and reads it at the end. All zeros is an empty one.
//
// It is a System V segment, marked for removal from the start. That leaves nothing behind however the launcher ends,
// and unlike a descriptor or a path under /proc, a number reaches every descendant in any user or PID namespace.
#pragma once

#include <memory>
#include <string>

#include "diag/counters.h"
#include "diag/freedoms.h"
#include "diag/rules.h"
#include "diag/trace.h"

namespace uroce::diag {

inline constexpr size_t kMostFaults = 64;

struct ReportMemory {
  struct Finding {
    std::atomic<uint64_t> count;
    std::atomic<uint32_t> order;  // From 1.
    // Of the first.
    StoredText<1024> message;
    StoredText<384> site;
    StoredText<256> fix;
    StoredText<128> allowed_by;

    // True for the one caller that is to fill in the text. It does that before it counts.
    bool claim(ReportMemory& memory) {
      uint32_t none = 0;
      return order == 0 && order.compare_exchange_strong(none, ++memory.findings_made);
    }
  };
  struct Call {
    StoredText<32> name;
    StoredText<96> site;
    StoredText<384> description;
  };
  struct Crash {
    std::atomic<int> signal;
    StoredText<2048> places;
    StoredText<8192> backtrace;
  };
  struct Wants {
    bool calls, crashes, suppressions, trace;
  };

  uint64_t layout;
  uint64_t token;  // The segment's number may be given out again.
  Wants wants;
  std::atomic<uint32_t> processes;
  std::atomic<uint32_t> findings_made;
  std::atomic<uint32_t> calls_made;
  std::atomic<uint32_t> counters_taken;
  std::array<std::atomic<uint64_t>, kMostFaults + 1> fired;  // The last is of those that came from `uroce inject`.
  // By rule, by severity, and by whether it is allowed.
  std::array<std::array<std::array<Finding, 2>, kSeverities>, rule::kCatalogue.size()> findings;
  std::array<Call, 4096> calls;
  Crash crash;  // The first.
  FreedomsTaken freedoms;
  TraceRing<StoredText<1016>, 4096> suppressions;
  std::array<Counters, 1 << 20> counters;
  TraceMemory trace;

  Finding& finding(const Rule& rule, Severity severity, bool allowed) {
    return findings.at(rule::position_of(rule))[static_cast<size_t>(severity)][allowed ? 1 : 0];
  }
  // Null if they are used up.
  Counters* take_counters();
};

struct DetachReportMemory {
  void operator()(ReportMemory* memory) const;
};
using AttachedReportMemory = std::unique_ptr<ReportMemory, DetachReportMemory>;

// Gives it with the name by which others attach it.
std::pair<AttachedReportMemory, std::string> make_report_memory();
// Null if it has gone with its launcher. Throws if it cannot be had, or is another build's or a stranger's.
AttachedReportMemory attach_report_memory(const std::string& name);

// This process's, or null.
ReportMemory* report_memory() noexcept;
// For good.
void join_report_memory(const std::string& name);

}  // namespace uroce::diag
