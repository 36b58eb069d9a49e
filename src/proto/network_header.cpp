#include "proto/network_header.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/udp.h>

#include <bit>
#include <cstring>

namespace uroce::proto {
namespace {

constexpr uint8_t kBthFollows = 0x1b;

struct PaddedIpv4 {
  std::array<std::byte, 20> spare;
  iphdr header;
};

uint16_t checksum(const iphdr& header) { return internet_checksum({std::as_bytes(std::span{&header, 1})}); }

Gid gid_of(uint32_t address) { return Gid::from_ipv4(std::bit_cast<std::array<uint8_t, 4>>(address)); }

}  // namespace

uint16_t internet_checksum(std::initializer_list<std::span<const std::byte>> parts) {
  uint32_t sum = 0;
  for (const auto part : parts) {
    for (size_t i = 0; i < part.size(); i += 2) sum += std::bit_cast<uint16_t>(std::array{part[i], part[i + 1]});
  }
  sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<uint16_t>(~(sum + (sum >> 16)));
}

NetworkHeaderBytes encode(const NetworkHeader& header, size_t packet_bytes, uint16_t ip_id) {
  const size_t payload_bytes = (header.is_grh ? 0 : sizeof(udphdr)) + packet_bytes;
  if (header.travels_in_ipv4()) {
    iphdr ip{};
    ip.version = IPVERSION;
    ip.ihl = sizeof ip / 4;
    ip.tos = header.traffic_class;
    ip.tot_len = htons(sizeof ip + payload_bytes);
    ip.id = htons(ip_id);
    ip.frag_off = htons(IP_DF);
    ip.ttl = header.hop_limit;
    ip.protocol = IPPROTO_UDP;
    std::memcpy(&ip.saddr, header.source.ipv4().data(), sizeof ip.saddr);
    std::memcpy(&ip.daddr, header.destination.ipv4().data(), sizeof ip.daddr);
    ip.check = checksum(ip);
    return std::bit_cast<NetworkHeaderBytes>(PaddedIpv4{{}, ip});
  }
  ip6_hdr ip{};
  ip.ip6_flow = htonl(6U << 28 | uint32_t{header.traffic_class} << 20 | (header.flow_label & 0xf'ffff));
  ip.ip6_plen = htons(payload_bytes);
  ip.ip6_nxt = header.is_grh ? kBthFollows : uint8_t{IPPROTO_UDP};
  ip.ip6_hlim = header.hop_limit;
  ip.ip6_src = std::bit_cast<in6_addr>(header.source);
  ip.ip6_dst = std::bit_cast<in6_addr>(header.destination);
  return std::bit_cast<NetworkHeaderBytes>(ip);
}

std::optional<NetworkHeader> decode_network_header(const NetworkHeaderBytes& bytes, bool may_be_ipv4) {
  const iphdr v4 = std::bit_cast<PaddedIpv4>(bytes).header;
  if (may_be_ipv4 && v4.version == IPVERSION && v4.ihl == sizeof v4 / 4 && checksum(v4) == 0) {
    return NetworkHeader{gid_of(v4.saddr), gid_of(v4.daddr), 0, v4.tos, v4.ttl};
  }
  const auto v6 = std::bit_cast<ip6_hdr>(bytes);
  const uint32_t flow = ntohl(v6.ip6_flow);
  if (flow >> 28 != 6 || (v6.ip6_nxt != IPPROTO_UDP && v6.ip6_nxt != kBthFollows)) return std::nullopt;
  return NetworkHeader{std::bit_cast<Gid>(v6.ip6_src),
                       std::bit_cast<Gid>(v6.ip6_dst),
                       flow & 0xf'ffff,
                       static_cast<uint8_t>(flow >> 20),
                       v6.ip6_hlim,
                       v6.ip6_nxt == kBthFollows};
}

}  // namespace uroce::proto
