#pragma once

#include <functional>

#include "proto/frame.h"

namespace uroce::link {

// One packet as a link received it, not yet checked.
struct Arrival {
  proto::Envelope envelope;
  std::span<const std::byte> packet;  // With its ICRC.
  uint16_t vlan_tag;
  bool id_known;            // A UDP socket does not show the IPv4 ID.
  proto::Mac source_mac{};  // Only from a packet socket.
};

using ArrivalHandler = std::function<void(Arrival&)>;

}  // namespace uroce::link
