#include "proto/frame.h"

#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/udp.h>

#include <bit>
#include <cstring>

#include "proto/packet.h"

namespace uroce::proto {
namespace {

template <class T>
std::byte* put(std::byte* out, const T& value) {
  std::memcpy(out, &value, sizeof value);
  return out + sizeof value;
}

template <class T>
bool take(std::span<const std::byte>& bytes, T& value) {
  if (bytes.size() < sizeof value) return false;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes = bytes.subspan(sizeof value);
  return true;
}

uint16_t ethertype_of(const NetworkHeader& header) {
  if (header.is_grh) return kRoceV1Ethertype;
  return header.source.is_ipv4() ? ETHERTYPE_IP : ETHERTYPE_IPV6;
}

// Leaves `bytes` at the IP packet's payload.
bool take_network_header(std::span<const std::byte>& bytes, uint16_t ethertype, Envelope& envelope) {
  NetworkHeaderBytes raw{};
  size_t payload_bytes = 0;
  if (ethertype == ETHERTYPE_IP) {
    iphdr ip{};
    if (!take(bytes, ip) || ip.protocol != IPPROTO_UDP) return false;
    put(raw.data() + sizeof raw - sizeof ip, ip);
    payload_bytes = ntohs(ip.tot_len) - sizeof ip;
    envelope.ip_id = ntohs(ip.id);
  } else {
    if (!take(bytes, raw)) return false;
    payload_bytes = ntohs(std::bit_cast<ip6_hdr>(raw).ip6_plen);
  }
  const auto header = decode_network_header(raw, ethertype == ETHERTYPE_IP);
  if (!header || ethertype_of(*header) != ethertype || payload_bytes > bytes.size()) return false;
  envelope.header = *header;
  bytes = bytes.first(payload_bytes);  // Ethernet pads short frames.
  return true;
}

}  // namespace

std::byte* write_envelope(const Envelope& envelope, size_t packet_bytes, std::byte* out) {
  const NetworkHeaderBytes network = encode(envelope.header, packet_bytes, envelope.ip_id);
  out = std::ranges::copy(std::span{network}.last(envelope.header.travels_in_ipv4() ? sizeof(iphdr) : network.size()),
                          out)
            .out;
  if (envelope.header.is_grh) return out;
  return put(out, std::array<uint16_t, 4>{htons(envelope.source_port), htons(kRocePort),
                                          htons(sizeof(udphdr) + packet_bytes), 0});
}

std::byte* write_frame_header(const LinkHeader& link, const Envelope& envelope, size_t packet_bytes, std::byte* out) {
  out = put(put(out, link.destination), link.source);
  if (link.vlan_tag != 0) out = put(put(out, htons(ETHERTYPE_VLAN)), htons(link.vlan_tag));
  return write_envelope(envelope, packet_bytes, put(out, htons(ethertype_of(envelope.header))));
}

void fill_ipv6_udp_checksum(std::byte* header_end, std::span<const std::byte> packet) {
  constexpr size_t kAddressesAndUdp = 2 * sizeof(in6_addr) + sizeof(udphdr);
  const std::array<uint16_t, 2> rest_of_pseudo_header{htons(sizeof(udphdr) + packet.size()), htons(IPPROTO_UDP)};
  const uint16_t sum = internet_checksum({std::span{header_end - kAddressesAndUdp, kAddressesAndUdp},
                                          std::as_bytes(std::span{rest_of_pseudo_header}), packet});
  put(header_end - sizeof sum, sum == 0 ? uint16_t{0xffff} : sum);
}

std::optional<Frame> parse_frame(std::span<const std::byte> bytes) {
  Frame frame{};
  uint16_t type = 0;
  if (!take(bytes, frame.link.destination) || !take(bytes, frame.link.source) || !take(bytes, type))
    return std::nullopt;
  if (ntohs(type) == ETHERTYPE_VLAN && (!take(bytes, frame.link.vlan_tag) || !take(bytes, type))) return std::nullopt;
  frame.link.vlan_tag = ntohs(frame.link.vlan_tag);
  if (!take_network_header(bytes, ntohs(type), frame.envelope)) return std::nullopt;
  if (!frame.envelope.header.is_grh) {
    udphdr udp{};
    if (!take(bytes, udp) || ntohs(udp.dest) != kRocePort) return std::nullopt;
    frame.envelope.source_port = ntohs(udp.source);
  }
  frame.packet = bytes;
  return frame;
}

}  // namespace uroce::proto
