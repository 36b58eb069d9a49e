// The entries of EFA's rings, as rdma-core's efa_io_defs.h lays them out. That header is not installed.
#pragma once

#include <array>
#include <cstdint>

namespace uroce::abi::efa {

enum class RingOpcode : uint8_t { kSend = 0, kRead = 1, kWrite = 2 };

// A local one's key has only 24 bits.
struct BufferDescriptor {
  uint32_t length, key;
  uint64_t address;
};

// Its SGEs or inline data follow it, on a READ or WRITE behind the remote buffer.
struct SendDescriptor {
  enum Ctrl1 : uint8_t { kOpcode = 0x0f, kHasImmediate = 0x10, kInline = 0x20, kExtension = 0x40, kIsMeta = 0x80 };
  enum Ctrl2 : uint8_t { kPhase = 0x01, kFirst = 0x04, kLast = 0x08, kCompletionWanted = 0x10 };

  uint16_t request_id;
  uint8_t ctrl1, ctrl2;
  uint16_t dest_qpn;
  uint16_t length;  // In SGEs, or in inline bytes.
  uint32_t immediate;
  uint16_t ah;
  uint8_t hints, reserved;
  uint32_t qkey;
  std::array<uint8_t, 12> unused;
};

// One SGE of a receive.
struct ReceiveDescriptor {
  static constexpr uint32_t kFirst = 1U << 30, kLast = 1U << 31;

  uint64_t address;
  uint16_t request_id, length;
  uint32_t key_and_flags;
};

struct CompletionDescriptor {
  enum Flags : uint8_t { kPhase = 0x01, kOfSend = 0x02, kOfReceive = 0x04, kHasImmediate = 0x08, kUnsolicited = 0x80 };
  static constexpr int kOpcodeShift = 4;

  uint16_t request_id;
  uint8_t status, flags;
  uint16_t qpn;
  // The rest is a receive's.
  uint16_t length, ah, source_qpn;
  uint32_t immediate;
  std::array<uint8_t, 16> source_gid;  // Of a WRITE, the length's high half.
};

// A CQ's doorbell has the consumer's count in its low half.
inline constexpr uint32_t kCqDoorbellArms = 1U << 31;

static_assert(sizeof(SendDescriptor) == 32 && sizeof(BufferDescriptor) == 16);
static_assert(sizeof(ReceiveDescriptor) == 16 && sizeof(CompletionDescriptor) == 32);

}  // namespace uroce::abi::efa
