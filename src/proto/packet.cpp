#include "proto/packet.h"

#include <endian.h>

#include <cstring>
#include <utility>

namespace uroce::proto {
namespace {

constexpr size_t kPsnWordAt = 8;
constexpr uint32_t kAckRequestBit = 1U << 31;

struct Reader {
  const std::byte* at;

  template <size_t kBytes, class T>
  void field(T& value) {
    uint64_t big = 0;
    std::memcpy(reinterpret_cast<std::byte*>(&big) + (8 - kBytes), std::exchange(at, at + kBytes), kBytes);
    if constexpr (requires { value.raw(); }) {
      value = T{static_cast<decltype(value.raw())>(be64toh(big))};
    } else {
      value = static_cast<T>(be64toh(big));
    }
  }
  void verbatim(uint32_t& value) { std::memcpy(&value, std::exchange(at, at + sizeof value), sizeof value); }
};

struct Writer {
  std::byte* at;

  template <size_t kBytes, class T>
  void field(const T& value) {
    uint64_t big = 0;
    if constexpr (requires { value.raw(); }) {
      big = htobe64(value.raw());
    } else {
      big = htobe64(static_cast<uint64_t>(value));
    }
    std::memcpy(std::exchange(at, at + kBytes), reinterpret_cast<std::byte*>(&big) + (8 - kBytes), kBytes);
  }
  void verbatim(uint32_t value) { std::memcpy(std::exchange(at, at + sizeof value), &value, sizeof value); }
};

// The layout, once for both directions. `flags` and `ack` are the BTH's two bytes of single bits.
template <class Cursor, class Fields>
void walk(Cursor& cursor, Fields& packet, uint8_t& flags, uint8_t& ack) {
  const PacketInfo& info = packet.info();
  cursor.template field<1>(packet.opcode);
  cursor.template field<1>(flags);
  cursor.template field<2>(packet.pkey);
  cursor.template field<1>(packet.congestion_bits);
  cursor.template field<3>(packet.destination);
  cursor.template field<1>(ack);
  cursor.template field<3>(packet.psn);
  if (info.headers == 0) return;
  if (info.has(kDeth)) cursor.template field<4>(packet.qkey), cursor.template field<4>(packet.source);
  if (info.has(kXrceth)) cursor.template field<4>(packet.srq);
  if (info.has(kFeth)) cursor.template field<4>(packet.flush_control);
  if (info.has(kReth) || info.has(kAtomicEth))
    cursor.template field<8>(packet.address), cursor.template field<4>(packet.rkey);
  if (info.has(kReth)) cursor.template field<4>(packet.length);
  if (info.has(kAtomicEth)) cursor.template field<8>(packet.swap_or_add), cursor.template field<8>(packet.compare);
  if (info.has(kAeth)) cursor.template field<1>(packet.syndrome), cursor.template field<3>(packet.msn);
  if (info.has(kAtomicAckEth)) cursor.template field<8>(packet.original);
  if (info.has(kImm)) cursor.verbatim(packet.immediate);
  if (info.has(kIeth)) cursor.template field<4>(packet.invalidated_key);
  if (info.has(kDcKey)) cursor.template field<8>(packet.dc_key);
  if (!info.has(kSrdh)) return;
  cursor.template field<4>(packet.srd.incarnation);
  cursor.template field<4>(packet.srd.sequence);
  cursor.template field<2>(packet.srd.slot);
  cursor.template field<2>(packet.srd.segment_bytes);
  cursor.template field<4>(packet.srd.segment);
}

constexpr size_t lookup_index(Kind kind, uint8_t position, uint16_t extra) {
  return (static_cast<size_t>(kind) * 4 + position) * 3 + (extra & (kImm | kIeth)) / kImm;
}

constexpr auto kOpcodeLookup = [] {
  std::array<uint8_t, lookup_index(Kind::kCnp, kOnly, kIeth)> lookup{};
  for (uint8_t opcode = 0; opcode < 32; ++opcode) {
    if (const PacketInfo& info = kPackets[opcode]; !info.name.empty())
      lookup[lookup_index(info.kind, info.position, info.headers)] = opcode;
  }
  lookup[lookup_index(Kind::kCnp, kOnly, 0)] = 1;
  return lookup;
}();

}  // namespace

uint8_t opcode_for(Service service, Kind kind, uint8_t position, uint16_t extra) {
  return static_cast<uint8_t>(service) |
         kOpcodeLookup[lookup_index(kind, position, (position & kLast) != 0 ? extra : 0)];
}

std::optional<Packet> parse(std::span<const std::byte> bytes) {
  if (bytes.size() < kBthBytes || bytes.size() % 4 != 0) return std::nullopt;
  Packet packet;
  packet.opcode = static_cast<uint8_t>(bytes[0]);
  const size_t offset = packet.info().payload_offset();
  if (packet.info().name.empty() || bytes.size() < offset) return std::nullopt;
  Reader reader{bytes.data()};
  uint8_t flags = 0;
  uint8_t ack = 0;
  walk(reader, packet, flags, ack);
  const size_t padding = flags >> 4 & 3;
  if ((flags & 0x0f) != 0 || bytes.size() < offset + padding) return std::nullopt;
  packet.solicited = (flags & 0x80) != 0;
  packet.migrated = (flags & 0x40) != 0;
  packet.ack_request = (ack & 0x80) != 0;
  packet.payload = bytes.subspan(offset, bytes.size() - offset - padding);
  return packet;
}

QueueNumber destination_of(std::span<const std::byte> packet) {
  QueueNumber destination{};
  Reader{&packet[kDestinationAt]}.field<3>(destination);
  return destination;
}

uint32_t run_length(std::span<const std::byte> bytes, size_t size) {
  if (!is_packet_size(size) || bytes.size() < 2 * size) return 1;
  const PacketInfo& info = kPackets[static_cast<uint8_t>(bytes[0])];
  const bool is_plain = (bytes[1] & std::byte{0x3f}) == std::byte{};  // No padding, and version 0.
  if (info.position != kMiddle || info.headers != 0 || !is_plain) return 1;
  const auto ack_and_psn = [&](uint32_t index) {
    uint32_t word = 0;
    Reader{&bytes[index * size + kPsnWordAt]}.field<4>(word);
    return word;
  };
  uint32_t count = 1;
  while (count < kLongestRun && (count + 1) * size <= bytes.size() &&
         std::memcmp(bytes.data(), &bytes[count * size], kPsnWordAt) == 0 &&
         (ack_and_psn(count) & ~kAckRequestBit) == ack_and_psn(count - 1) + 1)
    ++count;
  return count;
}

std::optional<Packet> parse_run(std::span<const std::byte> bytes, uint32_t count) {
  const size_t size = bytes.size() / count;
  std::optional<Packet> packet = parse(bytes.first(size - kIcrcBytes));
  if (!packet) return packet;
  packet->count = count;
  packet->ack_request = (bytes[bytes.size() - size + kPsnWordAt] & std::byte{kAckRequestBit >> 24}) != std::byte{};
  return packet;
}

std::byte* encode(const Packet& packet, size_t payload_bytes, std::byte* out) {
  const size_t padding = padded(payload_bytes) - payload_bytes;
  auto flags = static_cast<uint8_t>((packet.solicited ? 0x80 : 0) | (packet.migrated ? 0x40 : 0) | padding << 4);
  uint8_t ack = packet.ack_request ? 0x80 : 0;
  Writer writer{out};
  walk(writer, packet, flags, ack);
  if (padding != 0) std::memset(writer.at + payload_bytes, 0, padding);
  return writer.at;
}

}  // namespace uroce::proto
