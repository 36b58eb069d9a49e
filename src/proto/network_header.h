// The 40 bytes that precede each datagram in a UD receive: an IPv6 header, or 20 spare bytes and an IPv4 header.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "proto/gid.h"

namespace uroce::proto {

inline constexpr uint32_t kNetworkHeaderBytes = 40;
using NetworkHeaderBytes = std::array<std::byte, kNetworkHeaderBytes>;

struct NetworkHeader {
  Gid source;
  Gid destination;
  uint32_t flow_label;
  uint8_t traffic_class;
  uint8_t hop_limit;
  bool is_grh;   // RoCE v1: the layout of IPv6, whatever the addresses, and no UDP.
  uint8_t zero;  // In place of padding, which valgrind would report when this is sent to another process.

  constexpr bool travels_in_ipv4() const { return !is_grh && source.is_ipv4(); }
  bool operator==(const NetworkHeader&) const = default;
};

// Each part is of even length. 0 over data whose checksum is right.
uint16_t internet_checksum(std::initializer_list<std::span<const std::byte>> parts);

// `packet_bytes` counts from the BTH to the end of the ICRC.
NetworkHeaderBytes encode(const NetworkHeader& header, size_t packet_bytes, uint16_t ip_id = 0);
// The spare bytes may look like IPv6, so a valid IPv4 header wins unless that is ruled out.
std::optional<NetworkHeader> decode_network_header(const NetworkHeaderBytes& bytes, bool may_be_ipv4 = true);

}  // namespace uroce::proto
