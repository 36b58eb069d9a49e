#include "cm/addresses.h"

#include <fmt/ranges.h>
#include <net/if.h>

#include "cm/qp1/cm_ports.h"
#include "diag/explain.h"
#include "engine/loopback.h"
#include "link/interface.h"
#include "link/socket_address.h"
#include "verbs/process.h"

namespace uroce::cm {
namespace {

void refuse_on_efa(const Rule& rule) {
  if (!verbs::devices().front().is_efa()) return;
  refuse(rule,
         "an EFA has no IP address, so librdmacm cannot use it\n  fix: exchange GIDs and QP numbers some other way, or "
         "choose another profile");
}

std::optional<Endpoint> local_port_with(const proto::Gid& address) {
  const Endpoint port = verbs::devices().front().port_with(address);
  if (port.port != 0) return port;
  return is_loopback(address) ? std::optional{engine::kNetdevPort} : std::nullopt;
}

// The entry that suits the address best.
std::optional<Place> place_at(Endpoint port, const proto::Gid& address, Framing framing) {
  if (port.device >= verbs::devices().size()) return std::nullopt;
  verbs::Device& device = verbs::devices()[port.device];
  if (port.port > device.profile().phys_port_cnt || device.is_efa()) return std::nullopt;
  const auto merit = [&](const verbs::GidEntry& entry) {
    return std::tuple{entry.roce_v1 == framing.roce_v1 && entry.vlan == framing.vlan, entry.gid == address,
                      entry.gid.is_ipv4() == address.is_ipv4(), entry.gid.is_link_local() == address.is_link_local()};
  };
  std::optional<Place> best;
  for (uint32_t index = 0; index < device.profile().gid_tbl_len; ++index) {
    const auto entry = device.gid(port.port, index);
    if (entry && (!best || merit(*entry) > merit(best->entry)))
      best = {&device, port.port, static_cast<uint8_t>(index), *entry};
  }
  return best;
}

Place source_place(const proto::Gid& source, Framing framing) {
  auto place = place_of(source, framing);
  if (!place) place = place_at(engine::kNetdevPort, source, framing);  // Of a device that only other processes have.
  if (!place) refuse_on_efa(rule::kCmNoRoute);
  if (!place) refuse(rule::kCmNoRoute, "the port has no GID");
  return *place;
}

Way way_to_other_host(std::optional<proto::Gid> source, const proto::Gid& destination, const WireSettings& settings) {
  const unsigned interface = if_nametoindex(settings.netdev.c_str());
  const Framing framing{settings.cm_uses_roce_v1, settings.vlan};
  if (!source) {
    source = destination.is_multicast() ? source_place(destination, framing).entry.gid
                                        : link::source_towards(destination, interface);
  }
  const Place place = source_place(*source, framing);
  if (destination.is_multicast()) return {place, *source, destination};
  if (place.entry != verbs::GidEntry{*source, framing.roce_v1, framing.vlan}) {
    refuse(rule::kCmNoRoute, "the way to {} starts at {}, which is no GID of {} on {}", destination.text(),
           source->text(), std::string_view{place.device->name}, settings.netdev);
  }
  link::check_route(*source, destination, interface);
  return {place, *source, destination};
}

}  // namespace

bool is_loopback(const proto::Gid& address) {
  return address.is_ipv4() ? address.ipv4()[0] == 127 : address == std::bit_cast<proto::Gid>(in6addr_loopback);
}

IpAddress::IpAddress(const sockaddr* address) {
  if (address == nullptr) refuse(rule::kBadArgument, "the address is NULL");
  if (address->sa_family != AF_INET && address->sa_family != AF_INET6)
    refuse(rule::kBadArgument, "the address family is {}; AF_INET and AF_INET6 are offered", address->sa_family);
  std::memcpy(&storage_, address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
}

IpAddress::IpAddress(const proto::Gid& ip, uint16_t port) : IpAddress(link::SocketAddress{ip, port, 0}.get()) {}

proto::Gid IpAddress::ip() const {
  return link::gid_of(reinterpret_cast<const sockaddr*>(&storage_)).value_or(proto::Gid{});
}

// It is at the same place in both families.
uint16_t IpAddress::port() const {
  in_port_t big = 0;
  std::memcpy(&big, reinterpret_cast<const std::byte*>(&storage_) + offsetof(sockaddr_in, sin_port), sizeof big);
  return ntohs(big);
}

void IpAddress::set_port(uint16_t port) {
  const in_port_t big = htons(port);
  std::memcpy(reinterpret_cast<std::byte*>(&storage_) + offsetof(sockaddr_in, sin_port), &big, sizeof big);
}

void IpAddress::set_ip(const proto::Gid& ip) {
  auto* bytes = reinterpret_cast<uint8_t*>(&storage_);
  if (family() == AF_INET) {
    std::ranges::copy(ip.ipv4(), bytes + offsetof(sockaddr_in, sin_addr));
  } else {
    std::ranges::copy(ip.bytes, bytes + offsetof(sockaddr_in6, sin6_addr));
  }
}

bool IpAddress::is_wildcard() const { return CmBinding{.address = ip()}.is_wildcard(); }

std::string IpAddress::text() const {
  const proto::Gid address = ip();
  return address.is_ipv4() ? fmt::format("{}:{}", fmt::join(address.ipv4(), "."), port())
                           : fmt::format("[{}]:{}", address.text(), port());
}

std::optional<Place> place_of(const proto::Gid& address, Framing framing) {
  const auto port = local_port_with(address);
  return port ? place_at(*port, address, framing) : std::nullopt;
}

void refuse_as_foreign(const IpAddress& address) {
  refuse_on_efa(rule::kCmAddress);
  refuse(rule::kCmAddress, "{} is not an address of this host", address.text());
}

Way find_way(std::optional<proto::Gid> source, const proto::Gid& destination, const WireSettings& settings) {
  if (local_port_with(destination)) {
    const auto target = place_of(destination);
    const Place place = source_place(source.value_or(destination), {});
    return {place, source.value_or(target ? destination : place.entry.gid), target ? target->entry.gid : destination};
  }
  if (!settings.netdev.empty()) return way_to_other_host(source, destination, settings);
  if (!destination.is_multicast())
    refuse(rule::kCmNoRoute, "{} is no address of this host, and without --netdev nothing leaves it",
           destination.text());
  const Place place = source_place(source.value_or(destination), {});
  return {place, source.value_or(place.entry.gid), destination};
}

}  // namespace uroce::cm
