#include "proto/network_header.h"

#include <gtest/gtest.h>

namespace uroce::proto {
namespace {

TEST(NetworkHeader, Ipv4IsInTheLastTwentyBytesWithItsChecksum) {
  const NetworkHeader header{Gid::from_ipv4(std::array<uint8_t, 4>{192, 168, 0, 1}),
                             Gid::from_ipv4(std::array<uint8_t, 4>{192, 168, 0, 199}), 0, 0, 64};
  NetworkHeaderBytes bytes = encode(header, 87);
  const std::array<uint8_t, 20> expected{0x45, 0,    0,   0x73, 0, 0, 0x40, 0,   0x40, 0x11,
                                         0xb8, 0x61, 192, 168,  0, 1, 192,  168, 0,    199};
  EXPECT_TRUE(std::ranges::equal(std::span{bytes}.last<20>(), std::as_bytes(std::span{expected})));
  bytes[0] = std::byte{0x60};  // The first twenty are undefined, and may look like IPv6.
  EXPECT_EQ(decode_network_header(bytes).value_or(NetworkHeader{}).source, header.source);
}

TEST(NetworkHeader, Ipv6KeepsEveryField) {
  const NetworkHeader header{{{0xfe, 0x80, 1}}, {{0xfe, 0x80, 2}}, 0xabcde, 0x2e, 9};
  const NetworkHeader back = decode_network_header(encode(header, 100)).value_or(NetworkHeader{});
  EXPECT_EQ(std::tuple(back.source, back.destination, back.flow_label, back.traffic_class, back.hop_limit),
            std::tuple(header.source, header.destination, 0xabcdeU, 0x2e, 9));
  EXPECT_FALSE(decode_network_header({}));
}

}  // namespace
}  // namespace uroce::proto
