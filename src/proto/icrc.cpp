#include "proto/icrc.h"

#include <endian.h>

#ifdef UROCE_LIBDEFLATE
#include <libdeflate.h>
#else
#include <isa-l/crc.h>
#endif

#include <algorithm>
#include <cstring>

#include "proto/packet.h"

namespace uroce::proto {
namespace {

// The CRC that the ICRC is made with.
uint32_t extend_crc(uint32_t crc, std::span<const std::byte> bytes) {
#ifdef UROCE_LIBDEFLATE
  return libdeflate_crc32(crc, bytes.data(), bytes.size());
#else
  return crc32_gzip_refl(crc, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
#endif
}

// Polynomials are reflected: the top bit is x^0.
constexpr uint32_t kPolynomial = 0xedb8'8320;
constexpr uint32_t kOne = 0x8000'0000;

constexpr uint32_t times_x(uint32_t value) { return value >> 1 ^ ((value & 1) != 0 ? kPolynomial : 0); }
constexpr uint32_t over_x(uint32_t value) { return (value & kOne) != 0 ? (value ^ kPolynomial) << 1 | 1 : value << 1; }

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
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

uint32_t crc_of_envelope(const Envelope& envelope, size_t packet_bytes) {
  constexpr std::byte kOnes{0xff};
  std::array<std::byte, 8 + 40 + 8> head;
  std::byte* network = std::fill_n(head.data(), 8, kOnes);  // In place of InfiniBand's local route header.
  std::byte* end = write_envelope(envelope, packet_bytes, network);
  if (envelope.header.travels_in_ipv4()) {
    network[1] = network[8] = network[10] = network[11] = kOnes;  // TOS, TTL and checksum.
  } else {
    network[0] |= std::byte{0x0f};
    network[1] = network[2] = network[3] = network[7] = kOnes;  // Traffic class, flow label and hop limit.
  }
  if (!envelope.header.is_grh) end[-1] = end[-2] = kOnes;  // The UDP checksum.
  return extend_crc(0, {head.data(), end});
}

// The BTH's fifth byte counts as all ones. Changing the CRC that we start from by this has the same effect.
constexpr auto kAsIfMasked = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t congestion_bits = 0; congestion_bits < table.size(); ++congestion_bits)
    table[congestion_bits] = multiply(congestion_bits ^ 0xff, kRewind[1]);
  return table;
}();

uint32_t compute(uint32_t of_envelope, std::span<const std::byte> packet) {
  return extend_crc(of_envelope ^ kAsIfMasked[static_cast<uint8_t>(packet[4])],
                    packet.first(packet.size() - kIcrcBytes));
}

void store(uint32_t icrc, std::span<std::byte> packet) {
  icrc = htole32(icrc);
  std::memcpy(packet.last(kIcrcBytes).data(), &icrc, kIcrcBytes);
}

uint32_t carried_by(std::span<const std::byte> packet) {
  uint32_t carried = 0;
  std::memcpy(&carried, packet.last(kIcrcBytes).data(), kIcrcBytes);
  return le32toh(carried);
}

// Of the computed ICRC from the one that came.
std::optional<uint32_t> difference(const Envelope& envelope, std::span<const std::byte> packet) {
  if (!is_packet_size(packet.size())) return std::nullopt;
  return carried_by(packet) ^ compute(crc_of_envelope(envelope, packet.size()), packet);
}

}  // namespace

uint32_t extend_checksum(uint32_t sum, std::span<const std::byte> bytes) {
#ifdef UROCE_LIBDEFLATE
  return extend_crc(sum, bytes);
#else
  // ISA-L takes an int for the length, and a pointer that it does not write through.
  for (size_t size = 0; !bytes.empty(); bytes = bytes.subspan(size)) {
    size = std::min(bytes.size(), size_t{1} << 30);
    sum = crc32_iscsi(reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())), static_cast<int>(size),
                      sum);
  }
  return sum;
#endif
}

void seal(const Envelope& envelope, std::span<std::byte> packet) {
  store(compute(crc_of_envelope(envelope, packet.size()), packet), packet);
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

void FlowIcrc::use(const NetworkHeader& header, uint16_t source_port) {
  if (header == header_ && source_port == source_port_) return;
  header_ = header;
  source_port_ = source_port;
  ++flow_;
}

uint32_t FlowIcrc::start_of(uint16_t ip_id, size_t packet_bytes) {
  const uint64_t key = flow_ << 29 | packet_bytes << 16 | ip_id;
  Known& known = known_[(ip_id + packet_bytes * 17) % known_.size()];
  if (known.key != key) [[unlikely]]
    known = {key, crc_of_envelope({header_, source_port_, ip_id}, packet_bytes)};
  return known.crc;
}

void FlowIcrc::seal(uint16_t ip_id, std::span<std::byte> packet) {
  store(compute(start_of(ip_id, packet.size()), packet), packet);
}

bool FlowIcrc::is_sealed(uint16_t ip_id, std::span<const std::byte> packet) {
  return is_packet_size(packet.size()) && carried_by(packet) == compute(start_of(ip_id, packet.size()), packet);
}

}  // namespace uroce::proto
