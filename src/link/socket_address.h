#pragma once

#include <netinet/in.h>
#include <netinet/udp.h>
#include <sys/socket.h>

#include <bit>
#include <cstring>
#include <optional>

#include "base/linux_abi.h"
#include "base/system.h"
#include "proto/gid.h"
#include "proto/packet.h"
#include "shm/isolation.h"

namespace uroce::link {

// IPV6_FLOWINFO: the traffic class and the flow label. Its header clashes with the C library's.
inline constexpr int kIpv6FlowInfo = 11;

class SocketAddress {
 public:
  SocketAddress() = default;
  // Only a link-local or multicast IPv6 address takes notice of the interface.
  SocketAddress(const proto::Gid& address, uint16_t port, unsigned interface) {
    if (address.is_ipv4()) {
      const sockaddr_in ipv4{AF_INET, htons(port), {}, {}};
      std::memcpy(&storage_, &ipv4, sizeof ipv4);
      std::ranges::copy(address.ipv4(), reinterpret_cast<uint8_t*>(&storage_) + offsetof(sockaddr_in, sin_addr));
    } else {
      storage_ = {AF_INET6, htons(port), 0, std::bit_cast<in6_addr>(address), interface};
    }
  }

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage_); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return is_ipv4() ? sizeof(sockaddr_in) : sizeof storage_; }
  bool is_ipv4() const { return storage_.sin6_family == AF_INET; }
  uint16_t port() const { return ntohs(storage_.sin6_port); }  // At the same place in both.

 private:
  sockaddr_in6 storage_{};
};

inline std::optional<proto::Gid> gid_of(const sockaddr* address) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(address);
  if (address->sa_family == AF_INET)
    return proto::Gid::from_ipv4(std::span<const uint8_t, 4>{bytes + offsetof(sockaddr_in, sin_addr), 4});
  if (address->sa_family != AF_INET6) return std::nullopt;
  proto::Gid gid{};
  std::copy_n(bytes + offsetof(sockaddr_in6, sin6_addr), gid.bytes.size(), gid.bytes.begin());
  return gid;
}

// An isolated command's packets stay on this host unless it has an interface, and go by a port of its own. Their ICRCs
// and captures still say 4791.
inline uint16_t roce_udp_port(uint32_t interface) {
  return shm::isolation().number != 0 && interface == 0 ? shm::isolation().udp_port() : proto::kRocePort;
}

// False if the kernel lacks it, which callers ignore where they can do without.
inline bool set_option(const Fd& socket, int level, int name, int value = 1) {
  return setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

// `shared` is SO_REUSEPORT, SO_REUSEADDR or 0. An IPv6 address may still be being checked for duplicates.
inline Fd bound_udp_socket(const SocketAddress& address, int shared = 0) {
  Fd socket{checked(::socket(address.get()->sa_family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket")};
  set_option(socket, IPPROTO_IP, IP_FREEBIND);
  if (shared != 0) set_option(socket, SOL_SOCKET, shared);
  checked(bind(socket.get(), address.get(), address.size()), "bind");
  return socket;
}

// As large as net.core.rmem_max and wmem_max allow, up to this.
inline constexpr int kSocketBufferBytes = 4 << 20;

// `which` is SO_RCVBUF or SO_SNDBUF.
inline size_t buffer_bytes_of(const Fd& socket, int which) {
  int bytes = 0;
  socklen_t size = sizeof bytes;
  checked(getsockopt(socket.get(), SOL_SOCKET, which, &bytes, &size), "getsockopt");
  return bytes;
}

inline void prepare_to_receive(const Fd& socket) {
  set_option(socket, SOL_SOCKET, SO_RCVBUF, kSocketBufferBytes);
  set_option(socket, IPPROTO_UDP, UDP_GRO);
  set_option(socket, IPPROTO_UDP, UDP_NO_CHECK6_RX);  // RoCE senders leave the checksum 0.
  for (const int name : {IP_RECVTOS, IP_RECVTTL}) set_option(socket, IPPROTO_IP, name);
  for (const int name : {kIpv6FlowInfo, IPV6_RECVHOPLIMIT}) set_option(socket, IPPROTO_IPV6, name);
}

}  // namespace uroce::link
