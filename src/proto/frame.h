// What surrounds a packet: Ethernet, a VLAN tag, and either IP and UDP (RoCE v2) or a GRH (RoCE v1).
#pragma once

#include <optional>
#include <span>

#include "proto/network_header.h"

namespace uroce::proto {

using Mac = std::array<uint8_t, 6>;
inline constexpr uint16_t kRoceV1Ethertype = 0x8915;
inline constexpr size_t kMostFrameHeaderBytes = 18 + 40 + 8;

struct Envelope {
  NetworkHeader header;
  uint16_t source_port;  // UDP's.
  uint16_t ip_id;        // IPv4's. We always set "don't fragment".
};

struct LinkHeader {
  Mac destination;
  Mac source;
  uint16_t vlan_tag;  // Priority and id; 0 for an untagged frame.
};

// `packet_bytes` counts from the BTH to the end of the ICRC. Each returns the end of what it wrote.
std::byte* write_envelope(const Envelope& envelope, size_t packet_bytes, std::byte* out);
std::byte* write_frame_header(const LinkHeader& link, const Envelope& envelope, size_t packet_bytes, std::byte* out);

// RoCE leaves it 0, which IPv6 does not strictly allow. `header_end` is what write_frame_header returned.
void fill_ipv6_udp_checksum(std::byte* header_end, std::span<const std::byte> packet);

struct Frame {
  LinkHeader link;
  Envelope envelope;
  std::span<const std::byte> packet;  // With its ICRC.
};

// Empty unless it is a whole RoCE frame.
std::optional<Frame> parse_frame(std::span<const std::byte> bytes);

}  // namespace uroce::proto
