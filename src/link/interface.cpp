#include "link/interface.h"

#include <ifaddrs.h>
#include <linux/if_packet.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <thread>

#include "base/clock.h"
#include "diag/explain.h"
#include "link/socket_address.h"

namespace uroce::link {
namespace {

constexpr uint16_t kDiscardPort = 9;

template <class Callback>
void for_each_address(Callback visit) {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list{first, freeifaddrs};
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr != nullptr) visit(*entry);
  }
}

Fd routing_socket() {
  return Fd{checked(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE), "netlink")};
}

// Connecting a UDP socket asks for a route and sends nothing.
Fd routed_socket(const proto::Gid& source, const proto::Gid& destination, unsigned interface) {
  Fd socket = bound_udp_socket({source, 0, interface});
  const SocketAddress to{destination, kDiscardPort, interface};
  if (connect(socket.get(), to.get(), to.size()) != 0) {
    refuse(rule::kWireRoute, "{} cannot be reached from {}: {}", destination.text(), source.text(),
           std::generic_category().message(errno));
  }
  return socket;
}

std::optional<proto::Mac> known_neighbour(const proto::Gid& address, unsigned interface) {
  struct {
    nlmsghdr header;
    ndmsg neighbour;
    rtattr attribute;
    std::array<uint8_t, 16> address;
  } request{};
  const auto bytes =
      address.is_ipv4() ? std::span<const uint8_t>{address.ipv4()} : std::span<const uint8_t>{address.bytes};
  request.header = {static_cast<uint32_t>(sizeof request - sizeof request.address + bytes.size()), RTM_GETNEIGH,
                    NLM_F_REQUEST, 0, 0};
  request.neighbour.ndm_family = address.is_ipv4() ? AF_INET : AF_INET6;
  request.neighbour.ndm_ifindex = static_cast<int>(interface);
  request.attribute = {static_cast<uint16_t>(RTA_LENGTH(bytes.size())), NDA_DST};
  std::ranges::copy(bytes, request.address.begin());

  const Fd socket = routing_socket();
  struct {
    nlmsghdr header;
    ndmsg neighbour;
    alignas(rtattr) std::array<std::byte, 512> attributes;
  } reply{};
  checked(send(socket.get(), &request, request.header.nlmsg_len, 0), "netlink");
  long left = checked(recv(socket.get(), &reply, sizeof reply, 0), "netlink") -
              static_cast<long>(offsetof(decltype(reply), attributes));
  if (reply.header.nlmsg_type != RTM_NEWNEIGH) return std::nullopt;
  for (auto* attribute = reinterpret_cast<rtattr*>(reply.attributes.data()); RTA_OK(attribute, left);
       attribute = RTA_NEXT(attribute, left)) {
    if (attribute->rta_type == NDA_LLADDR && RTA_PAYLOAD(attribute) == sizeof(proto::Mac))
      return *static_cast<proto::Mac*>(RTA_DATA(attribute));
  }
  return std::nullopt;
}

}  // namespace

Interface read_interface(const std::string& name) {
  Interface interface;
  for_each_address([&](const ifaddrs& entry) {
    const std::string_view label{entry.ifa_name};
    if (label.substr(0, label.find(':')) != name) return;
    if (const auto address = gid_of(entry.ifa_addr)) interface.addresses.push_back(*address);
    if (entry.ifa_addr->sa_family != AF_PACKET) return;
    const auto& link = *reinterpret_cast<const sockaddr_ll*>(entry.ifa_addr);
    std::copy_n(link.sll_addr, interface.mac.size(), interface.mac.begin());
    interface.index = link.sll_ifindex;
    interface.up = (entry.ifa_flags & IFF_RUNNING) != 0;
  });
  ifreq request{};
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  if (ioctl(routing_socket().get(), SIOCGIFMTU, &request) == 0) interface.mtu = request.ifr_mtu;
  return interface;
}

bool is_own_address(const proto::Gid& address) {
  bool found = false;
  for_each_address([&](const ifaddrs& entry) { found = found || gid_of(entry.ifa_addr) == address; });
  return found;
}

Fd watch_interfaces() {
  Fd socket = routing_socket();
  const sockaddr_nl groups{AF_NETLINK, 0, 0, RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
  checked(bind(socket.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups), "netlink");
  return socket;
}

void discard_pending(const Fd& socket) {
  char byte = 0;
  while (recv(socket.get(), &byte, 1, MSG_DONTWAIT) >= 0 || errno == ENOBUFS) {
  }
}

proto::Gid source_towards(const proto::Gid& destination, unsigned interface) {
  const proto::Gid any = destination.is_ipv4() ? proto::Gid::from_ipv4(std::array<uint8_t, 4>{}) : proto::Gid{};
  SocketAddress chosen;
  socklen_t size = sizeof chosen;
  checked(getsockname(routed_socket(any, destination, interface).get(), chosen.get(), &size), "getsockname");
  return gid_of(chosen.get()).value_or(any);
}

void check_route(const proto::Gid& source, const proto::Gid& destination, unsigned interface) {
  routed_socket(source, destination, interface);
}

proto::Mac find_neighbour(const proto::NetworkHeader& header, unsigned interface) {
  using namespace std::chrono_literals;
  const proto::Gid& source = header.source;
  const proto::Gid& destination = header.destination;
  const auto& bytes = destination.bytes;
  if (destination.is_multicast()) {
    if (source.is_ipv4()) return {0x01, 0x00, 0x5e, static_cast<uint8_t>(bytes[13] & 0x7f), bytes[14], bytes[15]};
    return {0x33, 0x33, bytes[12], bytes[13], bytes[14], bytes[15]};
  }
  if (const auto mac = known_neighbour(destination, interface)) return *mac;
  send(routed_socket(source, destination, interface).get(), "", 0, 0);  // Makes the kernel ask.
  for (const Instant deadline = Clock::now() + 1s; Clock::now() < deadline; std::this_thread::sleep_for(1ms)) {
    if (const auto mac = known_neighbour(destination, interface)) return *mac;
  }
  // Linux asks nobody for such a GID. We do first, since an interface's link-local address need not hold its MAC.
  if (header.is_grh && destination.is_link_local())
    return {static_cast<uint8_t>(bytes[8] ^ 2), bytes[9], bytes[10], bytes[13], bytes[14], bytes[15]};
  refuse(rule::kWireNeighbour, "nothing on this Ethernet answers for {}", destination.text());
}

}  // namespace uroce::link
