// The connection manager's messages, as management datagrams to QP1.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "base/ids.h"
#include "proto/gid.h"
#include "proto/packet.h"

namespace uroce::proto {

inline constexpr QueueNumber kQp1{1};
inline constexpr uint32_t kQp1Qkey = 0x8001'0000;
inline constexpr size_t kMadBytes = 256;
inline constexpr size_t kMadPacketBytes = packet_bytes(kPackets[0x64], kMadBytes);
using Mad = std::array<std::byte, kMadBytes>;

// One end's name for a connection. Ours begin with the process's peer id, as QP numbers do.
enum class CommId : uint32_t { kNone = 0 };
constexpr PeerId peer_id_of(CommId id) { return static_cast<PeerId>(static_cast<uint32_t>(id) >> 24); }

enum class CmKind : uint8_t { kReq = 0x10, kMra, kRej, kRep, kRtu, kDreq, kDrep, kSidrReq, kSidrRep };
std::string_view name_of(CmKind kind);
size_t private_bytes(CmKind kind);

enum class CmSubject : uint8_t { kReq, kRep, kOther };
enum class CmTransport : uint8_t { kRc, kUc, kRd, kExtended };
inline constexpr uint8_t kExtendedIsXrc = 1;

// Of a REJ, and with a numbering of its own, of a SIDR_REP.
enum class CmReason : uint16_t {
  kSidrSuccess = 0,
  kSidrUnsupported = 1,
  kSidrRejected = 2,
  kTimeout = 4,
  kInvalidCommId = 6,
  kInvalidService = 8,
  kInvalidTransport = 9,
  kStale = 10,
  kInvalidGid = 12,
  kConsumer = 28,
  kVendorOption = 35,
};

// Every message's fields, in host order and from the sender's point of view. Those that a kind lacks are ignored.
struct CmMessage {
  CmKind kind{};
  uint64_t transaction = 0;
  CommId sender{};
  CommId receiver{};
  uint64_t service = 0;  // The port space, then 16 bits of port.
  uint64_t guid = 0;
  uint32_t qkey = 0;
  uint32_t qpn = 0;
  uint32_t xrc_qpn = 0;
  uint32_t psn = 0;  // The first that the sender expects.
  uint8_t responder_resources = 0;
  uint8_t initiator_depth = 0;
  uint8_t retry_count = 0;
  uint8_t rnr_retry_count = 0;
  bool flow_control = false;
  bool srq = false;
  CmTransport transport{};
  uint8_t extended_transport = 0;
  uint8_t receivers_timeout = 0;  // How long each side may take to answer. An MRA asks for more.
  uint8_t senders_timeout = 0;
  uint8_t max_retries = 0;
  uint8_t ack_timeout = 0;
  uint8_t mtu = 0;
  uint16_t pkey = 0;
  uint16_t senders_lid = 0;
  uint16_t receivers_lid = 0;
  Gid senders_gid{};
  Gid receivers_gid{};
  uint32_t flow_label = 0;
  uint8_t rate = 0;
  uint8_t traffic_class = 0;
  uint8_t hop_limit = 0;
  uint8_t service_level = 0;
  uint32_t ece_vendor = 0;
  uint32_t ece_options = 0;
  CmSubject subject{};
  CmReason reason{};
  std::array<std::byte, 36 + 256> private_data{};  // More than a MAD holds: see cm/fragments.h.

  bool is_request() const { return kind == CmKind::kReq || kind == CmKind::kSidrReq; }
  bool operator==(const CmMessage&) const = default;
};

Mad encode(const CmMessage& message);
// Empty unless it is a CM message of a known version and kind, for QP1 and with its Q_Key.
std::optional<CmMessage> parse_cm(const Packet& packet);
// The packet that carries one.
Packet qp1_packet(Psn psn);
// Of a packet with room for its ICRC.
std::array<std::byte, kMadPacketBytes> encode(const CmMessage& message, Psn psn);

// What a host says to a message that is for no connection or listener of its own.
std::optional<CmMessage> answer_for_nobody(const CmMessage& message);

// A request's private data begins with this.
struct IpHeader {
  static constexpr size_t kBytes = 36;
  Gid source;
  Gid destination;
  uint16_t source_port;
};
void write_ip_header(const IpHeader& header, CmMessage& request);
std::optional<IpHeader> read_ip_header(const CmMessage& request);

}  // namespace uroce::proto
