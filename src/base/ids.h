// Numbers that name things on the fabric.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace uroce {

// A process's place on this host: 1 to 255. Two users have the same one only when the host has run out of them.
enum class PeerId : uint8_t { kNone = 0 };
inline constexpr size_t kPeerIdCount = 256;
constexpr size_t index_of(PeerId peer_id) { return static_cast<size_t>(peer_id); }
inline constexpr auto kAllPeerIds = [] {
  std::array<PeerId, kPeerIdCount - 1> peer_ids{};
  for (size_t index = 0; index < peer_ids.size(); ++index) peer_ids[index] = static_cast<PeerId>(index + 1);
  return peer_ids;
}();

// Another user of this host. Zero stands for this process's own user, and for another host.
enum class OtherUser : uint32_t { kNone = 0 };
constexpr OtherUser other_user(uint32_t uid) { return static_cast<OtherUser>(uid + 1); }
constexpr uint32_t uid_of(OtherUser user) { return static_cast<uint32_t>(user) - 1; }

// The QP numbers whose packets one socket takes: a peer id, then one of its process's wire shards.
enum class QpBlock : uint16_t { kOfQp1 = 0 };
inline constexpr size_t kWireShards = 4;
inline constexpr int kQpBlockShift = 14;
inline constexpr int kShortQpBlockShift = 6;
constexpr QpBlock qp_block(PeerId peer_id, size_t wire_shard) {
  return static_cast<QpBlock>(index_of(peer_id) * kWireShards + wire_shard);
}
constexpr PeerId peer_id_of(QpBlock block) { return static_cast<PeerId>(static_cast<size_t>(block) / kWireShards); }
constexpr size_t wire_shard_of(QpBlock block) { return static_cast<size_t>(block) % kWireShards; }

// A QP or XRC SRQ number. It leads to its process with no lookup. EFA's have only 16 bits, so there the peer id is
// followed by 8 bits and not 16: a *short* number.
class QueueNumber {
 public:
  QueueNumber() = default;
  constexpr explicit QueueNumber(uint32_t raw) : bits_(raw & 0xff'ffff) {}
  constexpr QueueNumber(PeerId peer_id, uint16_t index) : bits_(static_cast<uint32_t>(peer_id) << 16 | index) {}
  constexpr bool is_short() const { return bits_ <= UINT16_MAX; }
  constexpr PeerId peer_id() const { return peer_id_of(block()); }
  constexpr QpBlock block() const {
    return static_cast<QpBlock>(bits_ >> (is_short() ? kShortQpBlockShift : kQpBlockShift));
  }
  constexpr size_t wire_shard() const { return wire_shard_of(block()); }
  constexpr uint16_t index() const { return static_cast<uint16_t>(bits_); }
  constexpr uint32_t raw() const { return bits_; }
  bool operator==(const QueueNumber&) const = default;

 private:
  uint32_t bits_;
};
inline constexpr QueueNumber kMulticastQpn{0xff'ffff};
static_assert(QueueNumber{0x12c1}.block() == QueueNumber{0x12c001}.block());
static_assert(kMulticastQpn.block() == qp_block(PeerId{0xff}, kWireShards - 1));

class Psn {  // No operator<: order on a circle is not transitive.
 public:
  Psn() = default;
  constexpr explicit Psn(uint32_t raw) : bits_(raw & 0xff'ffff) {}
  constexpr Psn operator+(uint32_t packets) const { return Psn{bits_ + packets}; }
  // In [-2^23, 2^23): negative for a duplicate, positive after a gap.
  constexpr int32_t ahead_of(Psn other) const { return static_cast<int32_t>((bits_ - other.bits_) << 8) >> 8; }
  constexpr Psn previous() const { return Psn{bits_ - 1}; }
  constexpr uint32_t raw() const { return bits_; }
  bool operator==(const Psn&) const = default;

 private:
  uint32_t bits_;
};
static_assert(Psn{0xff'ffff} + 1 == Psn{0} && Psn{1}.ahead_of(Psn{0xff'ffff}) == 2);

class Pkey {
 public:
  Pkey() = default;
  constexpr explicit Pkey(uint16_t raw) : bits_(raw) {}
  // Two limited members of a partition cannot talk to each other.
  constexpr bool admits(Pkey other) const {
    return ((bits_ ^ other.bits_) & ~kFullMember) == 0 && ((bits_ | other.bits_) & kFullMember) != 0;
  }
  constexpr uint16_t raw() const { return bits_; }

 private:
  static constexpr uint16_t kFullMember = 0x8000;
  uint16_t bits_;
};
static_assert(Pkey{0xffff}.admits(Pkey{0x7fff}) && !Pkey{0x7fff}.admits(Pkey{0x7fff}));

inline constexpr size_t kMaxDevices = 16;

// One port of one device. Port 0 is nowhere.
struct Endpoint {
  uint8_t device;
  uint8_t port;
  bool operator==(const Endpoint&) const = default;
};

// One opening of the device by one process. Unlike its peer id, it does not come back.
enum class ProcessId : uint32_t { kNone = 0 };
constexpr PeerId peer_id_of(ProcessId process) { return static_cast<PeerId>(process); }
constexpr ProcessId make_process_id(PeerId peer_id, uint64_t random) {
  return static_cast<ProcessId>((static_cast<uint32_t>(random) | 1U << 31) >> 8 << 8 | index_of(peer_id));
}

// Each device has its own QP numbers, so it takes both to name a QP.
enum class QpId : uint32_t { kNone = 0 };
constexpr QpId qp_id(uint8_t device, QueueNumber qpn) {
  return static_cast<QpId>(static_cast<uint32_t>(device % kMaxDevices) << 24 | qpn.raw());
}
constexpr QueueNumber qpn_of(QpId qp) { return QueueNumber{static_cast<uint32_t>(qp)}; }
constexpr uint8_t device_of(QpId qp) { return static_cast<uint32_t>(qp) >> 24 & 0xf; }

// EFA's name for a peer's GID within one process. Those below kMaxDevices stand for this host's devices.
enum class AhNumber : uint16_t { kUnknown = 0xffff };

// These are unique within a process.
enum class CqId : uint32_t { kNone = 0 };
enum class SrqId : uint32_t { kNone = 0 };
enum class ChannelId : uint32_t { kNone = 0 };
// A peer may still hold the descriptor of an old channel, so an id is an index under a generation.
inline constexpr uint32_t kChannelIndexes = 1 << 20;
constexpr uint32_t index_of(ChannelId channel) { return static_cast<uint32_t>(channel) % kChannelIndexes; }
enum class PdId : uint32_t { kNone = 0 };
enum class XrcdId : uint64_t { kNone = 0 };

}  // namespace uroce
