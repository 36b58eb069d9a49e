// The invariant CRC, which covers the IP and UDP headers but for the fields that routers change.
#pragma once

#include "proto/frame.h"

namespace uroce::proto {

// The quickest CRC that the library has, of what `sum` covers and then of `bytes`, for sums that never leave the
// process.
uint32_t extend_checksum(uint32_t sum, std::span<const std::byte> bytes);

// `packet` runs from the BTH to the end of the ICRC, and is at most kMostPacketBytes.
void seal(const Envelope& envelope, std::span<std::byte> packet);
bool is_sealed(const Envelope& envelope, std::span<const std::byte> packet);

// A UDP socket does not show the IPv4 ID, so this solves the ICRC for it and fills it in. That leaves 16 of the 32
// bits to find corruption with.
bool is_sealed_with_some_id(Envelope& envelope, std::span<const std::byte> packet);

// The same for a stream, whose packets differ in their envelopes only by size and IP ID. It remembers the envelopes'
// part of the CRC.
class FlowIcrc {
 public:
  void use(const NetworkHeader& header, uint16_t source_port);
  void seal(uint16_t ip_id, std::span<std::byte> packet);
  bool is_sealed(uint16_t ip_id, std::span<const std::byte> packet);

 private:
  struct Known {
    uint64_t key;
    uint32_t crc;
  };
  uint32_t start_of(uint16_t ip_id, size_t packet_bytes);

  NetworkHeader header_{};
  uint16_t source_port_ = 0;
  uint64_t flow_ = 0;
  std::array<Known, 256> known_{};
};

}  // namespace uroce::proto
