#pragma once

#include "base/status.h"
#include "proto/efa_status.h"

namespace uroce::srd {

using proto::EfaStatus;

// How one attempt at a request ended.
struct Answer {
  enum class Kind : uint8_t {
    kFinal,
    kInRing,      // Accepted. It is finished when its copy has been made.
    kOnWire,      // It is to travel in packets.
    kNotReady,    // The target has no receive.
    kUnanswered,  // No ACK would come.
    kDelayed,     // By something that hardware does not have, so no retry is spent.
  };
  Kind kind;
  EfaStatus status = EfaStatus::kOk;
  Status cause{};

  static constexpr Answer success() { return {Kind::kFinal}; }
  static constexpr Answer failure(EfaStatus status, Status cause) { return {Kind::kFinal, status, cause}; }
};

}  // namespace uroce::srd
