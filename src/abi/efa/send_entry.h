// Turns an entry of a send ring into a work request. Pure: whatever the bytes are, it reads only those.
#pragma once

#include <infiniband/verbs.h>

#include <span>

#include "abi/efa/ring_formats.h"
#include "base/ids.h"
#include "base/status.h"
#include "base/system.h"
#include "verbs/vendor_requests.h"

namespace uroce::abi::efa {

// The request points into this and into the entry. It still lacks its ibv_ah.
struct DecodedSend : Immovable {
  verbs::WorkRequest wr{};
  std::array<ibv_sge, 2> sges{};
  AhNumber ah{};
};

// `entry` must be a private copy. The request's wr_id is set even if it is refused.
Status decode_send(std::span<const std::byte> entry, bool phase, DecodedSend& send) noexcept;

}  // namespace uroce::abi::efa
