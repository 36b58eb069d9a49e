#pragma once

#include <infiniband/verbs.h>

#include "base/status.h"

namespace uroce::local {

// How one attempt at a work request ended.
struct Step {
  enum class Kind : uint8_t {
    kFinished,
    kInRing,      // Accepted. It is finished when its copy has been made.
    kNotReady,    // The receiver has no receive.
    kUnanswered,  // On the wire, no ACK would come.
    kDelayed,     // By something that hardware does not have, so no retry is spent.
  };
  Kind kind;
  uint8_t status;
  Status cause;

  static constexpr Step success() { return {Kind::kFinished, IBV_WC_SUCCESS, {}}; }
  static constexpr Step failure(ibv_wc_status status, Status cause) {
    return {Kind::kFinished, static_cast<uint8_t>(status), cause};
  }
  static constexpr Step in_ring() { return {Kind::kInRing, IBV_WC_SUCCESS, {}}; }
  static constexpr Step not_ready() { return {Kind::kNotReady, IBV_WC_RNR_RETRY_EXC_ERR, {}}; }
  static constexpr Step unanswered(Status cause) { return {Kind::kUnanswered, IBV_WC_RETRY_EXC_ERR, cause}; }
  static constexpr Step delayed() { return {Kind::kDelayed, IBV_WC_SUCCESS, {}}; }
};

}  // namespace uroce::local
