// The addresses that a port has when it is on no network interface. Any process can compute them.
#pragma once

#include <optional>

#include "base/ids.h"
#include "proto/gid.h"

namespace uroce::engine {

// The port that --netdev puts on an interface. Every other address of this host leads to it too.
inline constexpr Endpoint kNetdevPort{0, 1};
inline constexpr uint32_t kLoopbackGids = 4;

// Scripts hard-code the IPv4 GID as index 1 (rxe) or index 3 (ConnectX), so it is at both.
inline proto::Gid loopback_gid(Endpoint port, uint32_t index) {
  if (index == 0) return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0x75, 0x72, 0xff, 0xfe, 0, port.device, port.port}};
  if (index == 2) return {{0xfd, 0x75, 0x72, 0x6f, 0x63, 0x65, 0, 0, 0, 0, 0, 0, 0, 0, port.device, port.port}};
  return proto::Gid::from_ipv4(std::array<uint8_t, 4>{127, port.device, static_cast<uint8_t>(port.port - 1), 1});
}

inline std::optional<Endpoint> loopback_port_with(const proto::Gid& gid) {
  const Endpoint candidate = gid.is_ipv4() ? Endpoint{gid.bytes[13], static_cast<uint8_t>(gid.bytes[14] + 1)}
                                           : Endpoint{gid.bytes[14], gid.bytes[15]};
  for (uint32_t index = 0; index < kLoopbackGids && candidate.device < kMaxDevices; ++index) {
    if (loopback_gid(candidate, index) == gid) return candidate;
  }
  return std::nullopt;
}

// On InfiniBand. LIDs count from 1 through every port that there could be.
inline constexpr uint32_t kMaxPorts = 254;
constexpr uint16_t lid_of(Endpoint port) { return static_cast<uint16_t>(port.device * kMaxPorts + port.port); }
inline uint16_t lid_at(const proto::Gid& gid) { return lid_of(loopback_port_with(gid).value_or(kNetdevPort)); }
constexpr Endpoint port_with_lid(uint16_t lid) {
  if (lid == 0 || lid > kMaxDevices * kMaxPorts) return {};
  return {static_cast<uint8_t>((lid - 1) / kMaxPorts), static_cast<uint8_t>((lid - 1) % kMaxPorts + 1)};
}

// The kernel does not have the IPv6 ones, so their packets travel between stand-ins in 127.128.0.0/9.
inline proto::Gid carrier_of(const proto::Gid& gid) {
  const auto port = gid.is_ipv4() ? std::nullopt : loopback_port_with(gid);
  if (!port) return gid;
  return proto::Gid::from_ipv4(std::array<uint8_t, 4>{127, static_cast<uint8_t>(128 + port->device), port->port,
                                                      gid.is_link_local() ? uint8_t{1} : uint8_t{3}});
}

inline proto::Gid carried_by(const proto::Gid& carrier) {
  if (!carrier.is_ipv4() || carrier.bytes[12] != 127 || carrier.bytes[13] < 128) return carrier;
  return loopback_gid({static_cast<uint8_t>(carrier.bytes[13] - 128), carrier.bytes[14]}, carrier.bytes[15] - 1);
}

}  // namespace uroce::engine
