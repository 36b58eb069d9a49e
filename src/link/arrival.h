#pragma once

#include <functional>

#include "proto/frame.h"
#include "proto/packet.h"

namespace uroce::link {

// One packet as a link received it, or a run of them; see proto::run_length. Not yet checked.
struct Arrival {
  proto::Envelope envelope;           // The first packet's.
  std::span<const std::byte> packet;  // With its ICRC.
  uint16_t vlan_tag;
  bool id_known;            // A UDP socket does not show the IPv4 ID.
  proto::Mac source_mac{};  // Only from a packet socket.
  uint32_t count = 1;
  bool is_congested = false;  // A router has marked it, or our socket is filling up.

  // These come only from another user's process.
  OtherUser user = OtherUser::kNone;
  bool has_icrc = true;
  bool by_lid = false;
  uint8_t service_level = 0;
};

using ArrivalHandler = std::function<void(Arrival&)>;

// Cuts a train, whose packets are all `size` bytes but perhaps the last, into runs of at most `longest`. Returns the
// number of packets.
template <class Handler>
size_t for_each_run(Arrival train, size_t size, uint32_t longest, const Handler& handle) {
  std::span<const std::byte> left = train.packet;
  size_t packets = 0;
  do {
    Arrival run = train;
    run.count = proto::run_length(left.first(std::min(left.size(), size * longest)), size);
    run.packet = left.first(std::min(size * run.count, left.size()));
    left = left.subspan(run.packet.size());
    packets += run.count;
    train.envelope.ip_id += run.count;  // The likeliest.
    handle(run);
  } while (!left.empty());
  return packets;
}

inline bool is_marked_congested(const proto::NetworkHeader& header) { return (header.traffic_class & 3) == 3; }

}  // namespace uroce::link
