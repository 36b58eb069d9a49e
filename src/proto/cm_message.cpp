#include "proto/cm_message.h"

#include <algorithm>

namespace uroce::proto {
namespace {

constexpr size_t kMadHeaderBytes = 24;
// Base version 1, the CM's class, class version 2, the method Send.
constexpr std::array kCmPreamble{std::byte{1}, std::byte{7}, std::byte{2}, std::byte{3}};

struct CmKindInfo {
  std::string_view name;
  size_t private_bytes;  // They end the datagram.
};
constexpr auto kCmKinds = std::to_array<CmKindInfo>({{"REQ", 92},
                                                     {"MRA", 222},
                                                     {"REJ", 148},
                                                     {"REP", 196},
                                                     {"RTU", 224},
                                                     {"DREQ", 220},
                                                     {"DREP", 224},
                                                     {"SIDR_REQ", 216},
                                                     {"SIDR_REP", 136}});
constexpr size_t position_of(CmKind kind) { return static_cast<size_t>(kind) - static_cast<size_t>(CmKind::kReq); }

// A field's place, as the specification's tables give it: bytes from the end of the common header, then bits.
struct BitField {
  int byte;
  int bit;
  int width;
  size_t first_byte() const { return kMadHeaderBytes + byte; }
  size_t bytes() const { return (bit + width + 7) / 8; }
  int spare_bits() const { return static_cast<int>(bytes()) * 8 - bit - width; }
  uint64_t mask() const { return UINT64_MAX >> (64 - width); }
};

struct MadReader {
  std::span<const std::byte> mad;

  // `shift` says which bits of the value a split field holds.
  template <class T>
  void operator()(BitField field, T& value, int shift = 0) const {
    uint64_t bits = 0;
    for (const std::byte byte : mad.subspan(field.first_byte(), field.bytes()))
      bits = bits << 8 | static_cast<uint8_t>(byte);
    value = static_cast<T>(static_cast<uint64_t>(value) | (bits >> field.spare_bits() & field.mask()) << shift);
  }
  void operator()(int byte, Gid& gid) const {
    std::ranges::copy(mad.subspan(kMadHeaderBytes + byte, sizeof gid), reinterpret_cast<std::byte*>(&gid));
  }
};

struct MadWriter {
  Mad& mad;

  template <class T>
  void operator()(BitField field, const T& value, int shift = 0) const {
    uint64_t bits = (static_cast<uint64_t>(value) >> shift & field.mask()) << field.spare_bits();
    for (size_t left = field.bytes(); left > 0; --left, bits >>= 8)
      mad.at(field.first_byte() + left - 1) |= static_cast<std::byte>(bits);
  }
  void operator()(int byte, const Gid& gid) const {
    std::ranges::copy(std::as_bytes(std::span{gid.bytes}), &mad.at(kMadHeaderBytes + byte));
  }
};

template <class Message, class Field>
void request_fields(Message& message, const Field& field) {
  field({5, 0, 24}, message.ece_vendor);
  field({8, 0, 64}, message.service);
  field({16, 0, 64}, message.guid);
  field({32, 0, 24}, message.qpn);
  field({35, 0, 8}, message.responder_resources);
  field({39, 0, 8}, message.initiator_depth);
  field({43, 0, 5}, message.receivers_timeout);
  field({43, 5, 2}, message.transport);
  field({43, 7, 1}, message.flow_control);
  field({44, 0, 24}, message.psn);
  field({47, 0, 5}, message.senders_timeout);
  field({47, 5, 3}, message.retry_count);
  field({48, 0, 16}, message.pkey);
  field({50, 0, 4}, message.mtu);
  field({50, 5, 3}, message.rnr_retry_count);
  field({51, 0, 4}, message.max_retries);
  field({51, 4, 1}, message.srq);
  field({51, 5, 3}, message.extended_transport);
  field({52, 0, 16}, message.senders_lid);
  field({54, 0, 16}, message.receivers_lid);
  field(56, message.senders_gid);
  field(72, message.receivers_gid);
  field({88, 0, 20}, message.flow_label);
  field({91, 2, 6}, message.rate);
  field({92, 0, 8}, message.traffic_class);
  field({93, 0, 8}, message.hop_limit);
  field({94, 0, 4}, message.service_level);
  field({95, 0, 5}, message.ack_timeout);
}

template <class Message, class Field>
void reply_fields(Message& message, const Field& field) {
  field({12, 0, 24}, message.qpn);
  field({16, 0, 24}, message.xrc_qpn);
  field({20, 0, 24}, message.psn);
  field({15, 0, 8}, message.ece_vendor, 16);
  field({19, 0, 8}, message.ece_vendor, 8);
  field({23, 0, 8}, message.ece_vendor);
  field({24, 0, 8}, message.responder_resources);
  field({25, 0, 8}, message.initiator_depth);
  field({26, 0, 5}, message.ack_timeout);
  field({26, 7, 1}, message.flow_control);
  field({27, 0, 3}, message.rnr_retry_count);
  field({27, 3, 1}, message.srq);
  field({28, 0, 64}, message.guid);
}

// Serves reading and writing alike.
template <class Message, class Field>
void cm_fields(Message& message, const Field& field) {
  using enum CmKind;
  field({-16, 0, 64}, message.transaction);
  field({-4, 0, 32}, message.ece_options);
  field({0, 0, 32}, message.kind == kSidrRep ? message.receiver : message.sender);
  if (!message.is_request() && message.kind != kSidrRep) field({4, 0, 32}, message.receiver);
  switch (message.kind) {
    case kReq: return request_fields(message, field);
    case kRep: return reply_fields(message, field);
    case kMra: field({8, 0, 2}, message.subject); return field({9, 0, 5}, message.senders_timeout);
    case kRej:
      field({8, 0, 2}, message.subject);
      field({10, 0, 16}, message.reason);
      if (message.reason == CmReason::kTimeout) field({12, 0, 64}, message.guid);
      return;
    case kDreq: return field({8, 0, 24}, message.qpn);
    case kSidrReq: field({4, 0, 16}, message.pkey); return field({8, 0, 64}, message.service);
    case kSidrRep:
      field({4, 0, 8}, message.reason);
      field({8, 0, 24}, message.qpn);
      field({12, 0, 64}, message.service);
      return field({20, 0, 32}, message.qkey);
    case kRtu:
    case kDrep: return;
  }
}

constexpr BitField kAttributeId{-8, 0, 16};

}  // namespace

std::string_view name_of(CmKind kind) { return kCmKinds.at(position_of(kind)).name; }
size_t private_bytes(CmKind kind) { return kCmKinds.at(position_of(kind)).private_bytes; }

Mad encode(const CmMessage& message) {
  Mad mad{};
  std::ranges::copy(kCmPreamble, mad.begin());
  const MadWriter write{mad};
  write(kAttributeId, message.kind);
  cm_fields(message, write);
  if (message.kind == CmKind::kRej && message.reason == CmReason::kTimeout) write({9, 0, 7}, sizeof message.guid);
  const size_t size = private_bytes(message.kind);
  std::copy_n(message.private_data.begin(), size, mad.end() - size);
  return mad;
}

std::optional<CmMessage> parse_cm(const Packet& packet) {
  const std::span mad = packet.payload;
  if (packet.opcode != qp1_packet(Psn{0}).opcode || packet.destination != kQp1 || packet.qkey != kQp1Qkey ||
      mad.size() != kMadBytes || !std::ranges::equal(mad.first(kCmPreamble.size()), kCmPreamble)) {
    return std::nullopt;
  }
  const MadReader read{mad};
  uint16_t attribute = 0;
  read(kAttributeId, attribute);
  if (attribute < static_cast<uint16_t>(CmKind::kReq) || attribute > static_cast<uint16_t>(CmKind::kSidrRep))
    return std::nullopt;
  CmMessage message{static_cast<CmKind>(attribute)};
  cm_fields(message, read);
  std::ranges::copy(mad.last(private_bytes(message.kind)), message.private_data.begin());
  return message;
}

Packet qp1_packet(Psn psn) {
  return {.opcode = opcode_for(Service::kUd, Kind::kSend),
          .migrated = false,
          .destination = kQp1,
          .psn = psn,
          .qkey = kQp1Qkey,
          .source = kQp1};
}

std::array<std::byte, kMadPacketBytes> encode(const CmMessage& message, Psn psn) {
  std::array<std::byte, kMadPacketBytes> bytes{};
  std::ranges::copy(encode(message), encode(qp1_packet(psn), kMadBytes, bytes.data()));
  return bytes;
}

std::optional<CmMessage> answer_for_nobody(const CmMessage& message) {
  using enum CmKind;
  CmMessage answer{kRej, message.transaction, message.receiver, message.sender};
  switch (message.kind) {
    case kReq: answer.reason = CmReason::kInvalidService; return answer;
    case kRep:
      answer.subject = CmSubject::kRep;
      answer.reason = CmReason::kInvalidCommId;
      return answer;
    case kDreq: answer.kind = kDrep; return answer;
    case kSidrReq:
      answer.kind = kSidrRep;
      answer.service = message.service;
      answer.reason = CmReason::kSidrUnsupported;
      return answer;
    default: return std::nullopt;
  }
}

// A version byte, the IP version, the port, and two addresses of 16 bytes. An IPv4 one has only zeros before it.
void write_ip_header(const IpHeader& header, CmMessage& request) {
  auto* bytes = reinterpret_cast<uint8_t*>(request.private_data.data());
  const size_t size = header.source.is_ipv4() ? 4 : 16;
  bytes[1] = header.source.is_ipv4() ? 0x40 : 0x60;
  bytes[2] = header.source_port >> 8;
  bytes[3] = header.source_port;
  std::ranges::copy(std::span{header.source.bytes}.last(size), bytes + 20 - size);
  std::ranges::copy(std::span{header.destination.bytes}.last(size), bytes + 36 - size);
}

std::optional<IpHeader> read_ip_header(const CmMessage& request) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(request.private_data.data());
  const int version = bytes[1] >> 4;
  if (bytes[0] != 0 || (version != 4 && version != 6)) return std::nullopt;
  const auto address_at = [&](size_t offset) {
    Gid gid{};
    std::copy_n(bytes + offset, sizeof gid, gid.bytes.begin());
    return version == 4 ? Gid::from_ipv4(gid.ipv4()) : gid;
  };
  return IpHeader{address_at(4), address_at(20), static_cast<uint16_t>(bytes[2] << 8 | bytes[3])};
}

}  // namespace uroce::proto
