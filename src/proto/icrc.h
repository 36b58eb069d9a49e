// The invariant CRC, which covers the IP and UDP headers but for the fields that routers change.
#pragma once

#include "proto/frame.h"

namespace uroce::proto {

// `packet` runs from the BTH to the end of the ICRC, and is at most kMostPacketBytes.
void seal(const Envelope& envelope, std::span<std::byte> packet);
bool is_sealed(const Envelope& envelope, std::span<const std::byte> packet);

// A UDP socket does not show the IPv4 ID, so this solves the ICRC for it and fills it in. That leaves 16 of the 32
// bits to find corruption with.
bool is_sealed_with_some_id(Envelope& envelope, std::span<const std::byte> packet);

}  // namespace uroce::proto
