// The 40 bytes that precede each datagram in a UD receive: an IPv6 header, or 20 spare bytes and an IPv4 header.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "wire/gid.h"

namespace uroce::wire {

inline constexpr uint32_t kNetworkHeaderBytes = 40;
using NetworkHeaderBytes = std::array<std::byte, kNetworkHeaderBytes>;

struct NetworkHeader {
  Gid source;
  Gid destination;
  uint32_t flow_label;
  uint8_t traffic_class;
  uint8_t hop_limit;
};

NetworkHeaderBytes encode(const NetworkHeader& header, uint32_t udp_payload_bytes);
std::optional<NetworkHeader> decode_network_header(const NetworkHeaderBytes& bytes);

// BTH, DETH, immediate data, padding and ICRC included.
constexpr uint32_t datagram_packet_bytes(uint32_t message_bytes, bool immediate) {
  return 12 + 8 + (immediate ? 4 : 0) + (message_bytes + 3) / 4 * 4 + 4;
}

}  // namespace uroce::wire
