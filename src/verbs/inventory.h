// What a process has made and counted. It outlasts the closing of the last device, and starts afresh after a fork.
#pragma once

#include "inspect/hooks/qp_counters.h"
#include "inspect/hooks/quarantine.h"
#include "verbs/registry.h"

namespace uroce::verbs {

struct Inventory {
  Registry objects;
  inspect::Quarantine quarantine;
  inspect::QpCounters qp_counters;
  diag::Counters* wire_counters = nullptr;  // Null until a device is first opened.
  uint64_t pinned_bytes = 0;
};

}  // namespace uroce::verbs
