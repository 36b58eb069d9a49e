// Decides which packets, requests and calls a process's faults hit. A decision follows from the seed and from what
// is being decided, never from the clock, unless the fault names a time. Any thread may ask.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "base/ids.h"
#include "base/system.h"
#include "diag/call_site.h"
#include "inspect/fault/spec.h"

namespace uroce::fault {

struct Subject {
  std::string_view device;
  uint32_t qp_order = 0;  // Counts from 1 in each process. 0 is QP1.
  QueueNumber qpn{0};
  std::string_view opcode;
};

// One packet, request or call.
struct Occasion {
  Subject subject;
  std::string_view unit;  // "packet", "request" and so on.
  uint64_t position;      // Among the QP's of that unit, from 1.
  uint32_t attempt = 0;   // How often it was lost before.
  bool repeated = false;  // It was sent before and got through, so only timing brought it here.
  bool numbered = true;   // Whether nth counts it.
};

class Injector : Immovable {
 public:
  // `from_launcher` faults have their place in the report memory.
  void add(const std::vector<Spec>& specs, uint64_t seed, bool from_launcher);
  void clear();
  // Times count from here: when the device is opened, or for a later fault, when it is added.
  void start_clock();

  // The first fault of that kind which hits, logged and counted. The pointer stays valid.
  const Spec* hit(Kind kind, const Occasion& occasion);
  // The error that the call is to fail with, or 0. The caller explains it, with the reason that this notes.
  int error_for_call(std::string_view function);

  // Makes an incident due if this is its request. True if it did.
  bool count_request(const Occasion& occasion);
  struct Incident {
    const Spec* spec;
    std::optional<Subject> trigger;
    bool ends;  // Its time has run out.
  };
  // Hands over those that are due, and gives the time of the next. `apply` says whether anything was there to hit.
  Instant run_incidents(const std::function<bool(const Incident&)>& apply);

  // For the fault that the settings themselves carry out.
  void note_fired(Kind kind);

  bool has_packet_faults() const { return has_packet_faults_.load(std::memory_order_relaxed); }
  // As the user wrote them. Empty if none has.
  std::string fired_packet_faults() const;
  std::vector<std::pair<std::string, uint64_t>> times_fired() const;

  // In the child of a fork, which counts afresh.
  void restart();

 private:
  struct Armed {
    Spec spec;
    uint64_t salt;
    size_t report_memory_index;
    Instant since = kNever;
    uint64_t seen = 0;
    uint64_t fired = 0;
    bool cleared = false;
    std::optional<Subject> trigger;
    Instant ends_at = kNever;
    bool begun = false;
  };

  static bool decide(Armed& armed, const Occasion& occasion);
  static void count_firing(Armed& armed);
  const diag::CallSite::Name& name_of(const diag::CallSite& site, std::string_view function);

  mutable std::mutex mutex_;
  std::deque<Armed> faults_;
  bool started_ = false;
  std::atomic<bool> has_packet_faults_ = false;
  std::map<std::pair<std::string_view, diag::CallSite>, diag::CallSite::Name> sites_;
};

// Set for good under --strict and the like, in a sweep, and by the first fault. It is all that the data path looks at.
inline constinit std::atomic<bool> hooks_on = false;
inline bool hooks_enabled() { return hooks_on.load(std::memory_order_relaxed); }

// The one of this process, never destroyed.
Injector& injector();

}  // namespace uroce::fault
