#pragma once

#include "base/ids.h"
#include "proto/frame.h"

namespace uroce::engine {

// An address vector, resolved.
struct Route {
  proto::NetworkHeader header;
  Endpoint from;
  Endpoint to;  // Nowhere if no port of this host has the address.
  uint16_t vlan_tag;
  proto::Mac next_hop;  // Only where we make the frames ourselves.
  bool on_wire;
  bool infiniband;  // The link layer of `from`.
  bool by_lid;      // The program gave no GRH, so the addresses are only stand-ins.
  uint8_t service_level;
  OtherUser user;  // Whose process it leads to. Then packets travel through a Unix socket.

  bool is_local() const { return to.port != 0; }
  bool leads_to_other_user() const { return user != OtherUser::kNone; }
  bool needs_raw_frames() const { return !leads_to_other_user() && (header.is_grh || vlan_tag != 0); }
};

}  // namespace uroce::engine
