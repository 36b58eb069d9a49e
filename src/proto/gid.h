#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string>

namespace uroce::proto {

// On RoCE v2, an IPv6 address or an IPv4 one mapped into IPv6.
struct Gid {
  std::array<uint8_t, 16> bytes;

  static constexpr Gid from_ipv4(std::span<const uint8_t, 4> address) {
    return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, address[0], address[1], address[2], address[3]}};
  }
  constexpr std::span<const uint8_t, 4> ipv4() const { return std::span{bytes}.last<4>(); }
  constexpr bool is_ipv4() const { return *this == from_ipv4(ipv4()); }
  constexpr bool is_multicast() const { return bytes[0] == 0xff || (is_ipv4() && bytes[12] >> 4 == 0xe); }
  constexpr bool is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }
  // As two words: the default calls memcmp, several times for each packet.
  constexpr bool operator==(const Gid& other) const {
    struct Words {
      uint64_t first, second;
    };
    const auto ours = std::bit_cast<Words>(bytes);
    const auto theirs = std::bit_cast<Words>(other.bytes);
    return ours.first == theirs.first && ours.second == theirs.second;
  }

  std::string text() const;
};

}  // namespace uroce::proto
