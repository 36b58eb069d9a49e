// RoCE packets from the BTH to the end of the padding: the opcode table, parsing and encoding.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "base/ids.h"

namespace uroce::proto {

inline constexpr uint16_t kRocePort = 4791;
inline constexpr size_t kBthBytes = 12;
inline constexpr size_t kIcrcBytes = 4;
inline constexpr size_t kMostHeaderBytes = 44;    // An XRC atomic's.
inline constexpr size_t kDcExtraHeaderBytes = 4;  // Beyond that, on a WRITE of one packet with immediate data.
inline constexpr size_t kMostPacketBytes = kMostHeaderBytes + kDcExtraHeaderBytes + 4096 + kIcrcBytes;

// An opcode's top three bits.
enum class Service : uint8_t {
  kRc = 0x00,
  kUc = 0x20,
  kDc = 0x40,  // Ours, in the place of RD, which no card offers.
  kUd = 0x60,
  kCongestion = 0x80,
  kXrc = 0xa0,
  kOurs = 0xc0,
  kSrd = 0xe0
};

enum class Kind : uint8_t {
  kSend,
  kWrite,
  kRead,
  kCompareSwap,
  kFetchAdd,
  kAtomicWrite,
  kFlush,
  kReadResponse,
  kAck,
  kAtomicAck,
  kCnp,
  kProbe,
  kEcho,
  kReason
};

// In the order in which they follow the BTH.
enum Header : uint16_t {
  kDeth = 1,
  kXrceth = 2,
  kFeth = 4,
  kReth = 8,
  kAtomicEth = 16,
  kAeth = 32,
  kAtomicAckEth = 64,
  kImm = 128,
  kIeth = 256,
  kSrdh = 512,  // These two are ours.
  kDcKey = 1024
};
inline constexpr std::array<uint8_t, 11> kHeaderBytes{8, 4, 4, 16, 28, 4, 8, 4, 4, 16, 8};

enum Position : uint8_t { kMiddle = 0, kFirst = 1, kLast = 2, kOnly = 3 };

struct PacketInfo {
  std::string_view name;  // Empty for a reserved opcode.
  Kind kind{};
  uint8_t position = kOnly;
  uint16_t headers = 0;

  constexpr bool has(Header header) const { return (headers & header) != 0; }
  constexpr bool is_first() const { return (position & kFirst) != 0; }
  constexpr bool is_last() const { return (position & kLast) != 0; }
  constexpr bool is_request() const { return kind < Kind::kReadResponse; }
  constexpr size_t payload_offset() const {
    size_t offset = kBthBytes;
    for (size_t bit = 0; headers >> bit != 0; ++bit) offset += (headers >> bit & 1) != 0 ? kHeaderBytes[bit] : 0;
    return offset;
  }
};

inline constexpr uint8_t kProbeOpcode = 0xc0;
inline constexpr uint8_t kEchoOpcode = 0xc1;
inline constexpr uint8_t kReasonOpcode = 0xc2;  // Text: why the request with this PSN is about to get a NAK.
// SRD's packets are not public, so these are ours too. docs/efa.md describes them.
inline constexpr uint8_t kSrdSendOpcode = 0xe0;  // Each of these three is followed by its twin with immediate data.
inline constexpr uint8_t kSrdWriteOpcode = 0xe2;
inline constexpr uint8_t kSrdUdSendOpcode = 0xe4;
inline constexpr uint8_t kSrdReadOpcode = 0xe6;
inline constexpr uint8_t kSrdReadResponseOpcode = 0xe8;
inline constexpr uint8_t kSrdAckOpcode = 0xe9;
inline constexpr size_t kSrdExtraHeaderBytes = 12;  // Beyond kMostHeaderBytes.

inline constexpr auto kPackets = [] {
  using enum Kind;
  std::array<PacketInfo, 256> table{};  // Any byte off the wire is a safe index.
  table[0x00] = {"SEND_FIRST", kSend, kFirst};
  table[0x01] = {"SEND_MIDDLE", kSend, kMiddle};
  table[0x02] = {"SEND_LAST", kSend, kLast};
  table[0x03] = {"SEND_LAST_IMM", kSend, kLast, kImm};
  table[0x04] = {"SEND_ONLY", kSend, kOnly};
  table[0x05] = {"SEND_ONLY_IMM", kSend, kOnly, kImm};
  table[0x06] = {"WRITE_FIRST", kWrite, kFirst, kReth};
  table[0x07] = {"WRITE_MIDDLE", kWrite, kMiddle};
  table[0x08] = {"WRITE_LAST", kWrite, kLast};
  table[0x09] = {"WRITE_LAST_IMM", kWrite, kLast, kImm};
  table[0x0a] = {"WRITE_ONLY", kWrite, kOnly, kReth};
  table[0x0b] = {"WRITE_ONLY_IMM", kWrite, kOnly, kReth | kImm};
  table[0x0c] = {"READ_REQUEST", kRead, kOnly, kReth};
  table[0x0d] = {"READ_RESPONSE_FIRST", kReadResponse, kFirst, kAeth};
  table[0x0e] = {"READ_RESPONSE_MIDDLE", kReadResponse, kMiddle};
  table[0x0f] = {"READ_RESPONSE_LAST", kReadResponse, kLast, kAeth};
  table[0x10] = {"READ_RESPONSE_ONLY", kReadResponse, kOnly, kAeth};
  table[0x11] = {"ACKNOWLEDGE", kAck, kOnly, kAeth};
  table[0x12] = {"ATOMIC_ACKNOWLEDGE", kAtomicAck, kOnly, kAeth | kAtomicAckEth};
  table[0x13] = {"COMPARE_SWAP", kCompareSwap, kOnly, kAtomicEth};
  table[0x14] = {"FETCH_ADD", kFetchAdd, kOnly, kAtomicEth};
  table[0x16] = {"SEND_LAST_INV", kSend, kLast, kIeth};
  table[0x17] = {"SEND_ONLY_INV", kSend, kOnly, kIeth};
  table[0x1c] = {"FLUSH", kFlush, kOnly, kFeth | kReth};
  table[0x1d] = {"ATOMIC_WRITE", kAtomicWrite, kOnly, kReth};
  const auto derive = [&](Service service, size_t first, size_t last, uint16_t request_header) {
    for (size_t low = first; low <= last; ++low) {
      PacketInfo& info = table[static_cast<size_t>(service) | low] = table[low];
      if (info.is_request()) info.headers |= request_header;
    }
  };
  derive(Service::kUc, 0x00, 0x0b, 0);
  derive(Service::kUd, 0x04, 0x05, kDeth);
  derive(Service::kXrc, 0x00, 0x1d, kXrceth);
  // DC's packets are not public. docs/mlx5.md describes ours.
  derive(Service::kDc, 0x00, 0x17, 0);
  for (PacketInfo& info : std::span{table}.subspan(static_cast<size_t>(Service::kDc), 0x18))
    info.headers |= kDeth | (info.is_request() && info.is_first() ? kDcKey : 0);
  table[0x81] = {"CNP", kCnp};
  // Three of the opcodes that the specification leaves to manufacturers. Other devices drop them.
  table[kProbeOpcode] = {"PACING_PROBE", kProbe, kOnly, kDeth};
  table[kEchoOpcode] = {"PACING_ECHO", kEcho, kOnly, kDeth};
  table[kReasonOpcode] = {"NAK_REASON", kReason, kOnly, kDeth};
  constexpr uint16_t kOfSrdRequest = kDeth | kReth | kImm | kSrdh;
  table[kSrdSendOpcode] = {"SRD_SEND", kSend, kOnly, kOfSrdRequest};
  table[kSrdSendOpcode + 1] = {"SRD_SEND_IMM", kSend, kOnly, kOfSrdRequest};
  table[kSrdWriteOpcode] = {"SRD_WRITE", kWrite, kOnly, kOfSrdRequest};
  table[kSrdWriteOpcode + 1] = {"SRD_WRITE_IMM", kWrite, kOnly, kOfSrdRequest};
  table[kSrdUdSendOpcode] = {"SRD_UD_SEND", kSend, kOnly, kOfSrdRequest};
  table[kSrdUdSendOpcode + 1] = {"SRD_UD_SEND_IMM", kSend, kOnly, kOfSrdRequest};
  table[kSrdReadOpcode] = {"SRD_READ", kRead, kOnly, kOfSrdRequest};
  table[kSrdReadResponseOpcode] = {"SRD_READ_RESPONSE", kReadResponse, kOnly, kDeth | kSrdh};
  table[kSrdAckOpcode] = {"SRD_ACKNOWLEDGE", kAck, kOnly, kDeth | kAeth | kSrdh};
  return table;
}();
static_assert(kPackets[kSrdSendOpcode].payload_offset() == kMostHeaderBytes + kSrdExtraHeaderBytes);
static_assert(kPackets[0x4b].payload_offset() == kMostHeaderBytes + kDcExtraHeaderBytes);
static_assert(kPackets[0x0b].payload_offset() == 32 && kPackets[0xb3].payload_offset() == kMostHeaderBytes);

constexpr Service service_of(uint8_t opcode) { return static_cast<Service>(opcode & 0xe0); }

// `extra` is kImm, kIeth or 0, and counts only on a last packet.
uint8_t opcode_for(Service service, Kind kind, uint8_t position = kOnly, uint16_t extra = 0);

enum class AethSyndrome : uint8_t {
  kAck = 0x1f,       // With no credit count.
  kNotReady = 0x20,  // Plus the timer's code.
  kSequenceError = 0x60,
  kInvalidRequest = 0x61,
  kAccessError = 0x62,
  kOperationError = 0x63,
};
constexpr bool is_ack(AethSyndrome syndrome) { return static_cast<uint8_t>(syndrome) >> 5 == 0; }
constexpr bool is_not_ready(AethSyndrome syndrome) { return static_cast<uint8_t>(syndrome) >> 5 == 1; }

// Says which part of which message an SRD packet is, or answers.
struct SrdHeader {
  uint32_t incarnation = 0;  // Tells the sender's QP from an earlier one with its number.
  uint32_t sequence = 0;     // Rises with each message.
  uint16_t slot = 0;         // It holds one message at a time, so the receiver need remember only that one.
  uint16_t segment_bytes = 0;
  uint32_t segment = 0;  // In an ACK, how many have been taken.
};

// Every header's fields, in host order. Those that the opcode lacks are ignored.
struct Packet {
  uint8_t opcode = 0;
  bool solicited = false;
  bool migrated = true;
  bool ack_request = false;
  uint8_t congestion_bits = 0;
  Pkey pkey{0xffff};
  QueueNumber destination{0};
  Psn psn{0};

  uint32_t qkey = 0;  // Of DC, the number of the connection.
  QueueNumber source{0};
  QueueNumber srq{0};
  uint32_t flush_control = 0;
  uint64_t address = 0;
  uint32_t rkey = 0;
  uint32_t length = 0;
  uint64_t swap_or_add = 0;
  uint64_t compare = 0;
  AethSyndrome syndrome = AethSyndrome::kAck;
  uint32_t msn = 0;
  uint64_t original = 0;
  uint32_t immediate = 0;  // In network order, as verbs carry it.
  uint32_t invalidated_key = 0;
  SrdHeader srd{};
  uint64_t dc_key = 0;

  std::span<const std::byte> payload;  // Of a parsed packet.

  // A parsed packet may stand for a run of middle packets that lie one after another. `ack_request` is the last's.
  uint32_t count = 1;
  const PacketInfo& info() const { return kPackets[opcode]; }
  Psn last_psn() const { return psn + (count - 1); }
  std::span<const std::byte> payload_of(uint32_t index) const {
    return {payload.data() + index * (kBthBytes + payload.size() + kIcrcBytes), payload.size()};
  }
  void skip(uint32_t packets) {
    payload = payload_of(packets);
    psn = psn + packets;
    count -= packets;
  }
};

// `bytes` excludes the ICRC. Empty if they are too few, or the opcode or version is unknown.
std::optional<Packet> parse(std::span<const std::byte> bytes);

// Of a packet that has a whole BTH. Packet filters look at the same place.
inline constexpr uint32_t kDestinationAt = 5;
QueueNumber destination_of(std::span<const std::byte> packet);

inline constexpr uint32_t kLongestRun = 64;
// How many of the packets in `bytes`, from the first, make a run: middles of one message, of which only the last may
// ask for an ACK. Each is `size` bytes with its ICRC. At least 1.
uint32_t run_length(std::span<const std::byte> bytes, size_t size);
// `bytes` holds `count` packets with their ICRCs.
std::optional<Packet> parse_run(std::span<const std::byte> bytes, uint32_t count);

constexpr bool is_packet_size(size_t bytes) {
  return bytes >= kBthBytes + kIcrcBytes && bytes <= kMostPacketBytes && bytes % 4 == 0;
}
constexpr size_t padded(size_t payload_bytes) { return (payload_bytes + 3) / 4 * 4; }
constexpr size_t packet_bytes(const PacketInfo& info, size_t payload_bytes) {
  return info.payload_offset() + padded(payload_bytes) + kIcrcBytes;
}

// Writes the headers and the padding, and returns where the payload goes.
std::byte* encode(const Packet& packet, size_t payload_bytes, std::byte* out);

}  // namespace uroce::proto
