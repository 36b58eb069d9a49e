#include "proto/icrc.h"

#include <endian.h>
#include <isa-l/crc.h>

#include <cstring>

#include "proto/packet.h"

namespace uroce::proto {
namespace {

// Polynomials are reflected: the top bit is x^0.
constexpr uint32_t kPolynomial = 0xedb8'8320;
constexpr uint32_t kOne = 0x8000'0000;

constexpr uint32_t times_x(uint32_t value) { return value >> 1 ^ ((value & 1) != 0 ? kPolynomial : 0); }
constexpr uint32_t over_x(uint32_t value) { return (value & kOne) != 0 ? (value ^ kPolynomial) << 1 | 1 : value << 1; }

uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= (a & kOne) != 0 ? b : 0;
  return product;
}

// Entry n undoes what n words of input do to a difference in the CRC.
constexpr auto kRewind = [] {
  std::array<uint32_t, kMostPacketBytes / 4 + 6> table{kOne};
  for (size_t words = 1; words < table.size(); ++words) {
    table[words] = table[words - 1];
    for (int bit = 0; bit < 32; ++bit) table[words] = over_x(table[words]);
  }
  return table;
}();

uint32_t compute(const Envelope& envelope, std::span<const std::byte> packet) {
  constexpr std::byte kOnes{0xff};
  std::array<std::byte, 8 + 40 + 8 + kBthBytes> head;
  std::byte* network = std::fill_n(head.data(), 8, kOnes);  // In place of InfiniBand's local route header.
  std::byte* bth = write_envelope(envelope, packet.size(), network);
  if (envelope.header.travels_in_ipv4()) {
    network[1] = network[8] = network[10] = network[11] = kOnes;  // TOS, TTL and checksum.
  } else {
    network[0] |= std::byte{0x0f};
    network[1] = network[2] = network[3] = network[7] = kOnes;  // Traffic class, flow label and hop limit.
  }
  if (!envelope.header.is_grh) bth[-1] = bth[-2] = kOnes;  // The UDP checksum.
  std::memcpy(bth, packet.data(), kBthBytes);
  bth[4] = kOnes;  // The congestion bits.
  const auto extend = [](uint32_t crc, const std::byte* from, const std::byte* to) {
    return crc32_gzip_refl(crc, reinterpret_cast<const unsigned char*>(from), to - from);
  };
  return extend(extend(0, head.data(), bth + kBthBytes), packet.data() + kBthBytes,
                packet.data() + packet.size() - kIcrcBytes);
}

// Of the computed ICRC from the one that came.
std::optional<uint32_t> difference(const Envelope& envelope, std::span<const std::byte> packet) {
  if (!is_packet_size(packet.size())) return std::nullopt;
  uint32_t carried = 0;
  std::memcpy(&carried, packet.last(kIcrcBytes).data(), kIcrcBytes);
  return le32toh(carried) ^ compute(envelope, packet);
}

}  // namespace

void seal(const Envelope& envelope, std::span<std::byte> packet) {
  const uint32_t icrc = htole32(compute(envelope, packet));
  std::memcpy(packet.last(kIcrcBytes).data(), &icrc, kIcrcBytes);
}

bool is_sealed(const Envelope& envelope, std::span<const std::byte> packet) {
  return difference(envelope, packet) == 0U;
}

bool is_sealed_with_some_id(Envelope& envelope, std::span<const std::byte> packet) {
  const auto found = difference(envelope, packet);
  if (!found || *found == 0 || !envelope.header.travels_in_ipv4()) return found == 0U;
  // From the word of ID and flags, the CRC ran over 16 bytes of IP, 8 of UDP, and the packet without its ICRC.
  const uint32_t id_and_flags = be32toh(htole32(multiply(*found, kRewind[(packet.size() + 20) / 4])));
  envelope.ip_id ^= id_and_flags >> 16;
  return (id_and_flags & 0xffff) == 0;
}

}  // namespace uroce::proto
