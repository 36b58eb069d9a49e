// What --chaos has done, in the report memory, so that the launcher can tell of it however the command ends.
#pragma once

#include "diag/trace.h"

namespace uroce::diag {

enum class Freedom : uint8_t {
  kLateRequest,
  kEarlyCompletion,
  kLateCompletion,
  kReadOvertaken,
  kWriteOvertaken,
  kBytesOutOfOrder,
  kLateArming,
  kLateCmMessage,
  kEarlyCmEvent,
  kSrdOvertaken,
};
inline constexpr auto kFreedomNames = std::to_array<std::string_view>(
    {"late-request", "early-completion", "late-completion", "read-overtaken", "write-overtaken", "bytes-out-of-order",
     "late-arming", "late-cm-message", "early-cm-event", "srd-overtaken"});

struct FreedomTaken {
  Instant time;
  pid_t process;
  StoredText<116> what;
};

// The last few of each kind, since the common ones would soon push the rare ones out of one list.
using FreedomsTaken = std::array<TraceRing<FreedomTaken, 2>, kFreedomNames.size()>;

}  // namespace uroce::diag
