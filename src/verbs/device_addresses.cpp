// A port's GIDs and LID, and the route that an address vector means.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>

#include "diag/explain.h"
#include "engine/loopback.h"
#include "link/interface.h"
#include "link/outbox.h"
#include "verbs/device.h"

namespace uroce::verbs {
namespace {

constexpr uint32_t kLinkLocalIndex = 0;
constexpr uint32_t kIpv4Index = 1;
constexpr uint32_t kIpv6Index = 2;

// An iWARP port's only GID is its MAC address, padded with zeros.
proto::Gid mac_gid(Endpoint port) { return {{0x02, 0x75, 0x72, 0, port.device, port.port}}; }

// Packets need IP addresses, so the port's IPv4 one stands in for its MAC address.
proto::Gid as_ip_address(const proto::Gid& gid) {
  const Endpoint port{gid.bytes[4], gid.bytes[5]};
  return port.device < kMaxDevices && gid == mac_gid(port) ? engine::loopback_gid(port, kIpv4Index) : gid;
}

std::optional<GidEntry> loopback_entry(Endpoint port, GidKind kind) {
  using enum GidKind;
  switch (kind) {
    case kEmpty: break;
    case kLinkLocal:
    case kLinkLocalV1: return GidEntry{engine::loopback_gid(port, kLinkLocalIndex), kind == kLinkLocalV1};
    case kIpv4:
    case kIpv4V1: return GidEntry{engine::loopback_gid(port, kIpv4Index), kind == kIpv4V1};
    case kIpv6:
    case kIpv6V1: return GidEntry{engine::loopback_gid(port, kIpv6Index), kind == kIpv6V1};
    case kMac: return GidEntry{mac_gid(port)};
  }
  return std::nullopt;
}

}  // namespace

uint16_t Device::lid(uint32_t port) const {
  check_port(port);
  return is_infiniband() ? engine::lid_of({index_, static_cast<uint8_t>(port)}) : 0;
}

std::optional<GidEntry> Device::gid(uint32_t port, uint32_t index) const {
  check_port(port);
  if (index >= profile_.gid_tbl_len)
    refuse(rule::kGidIndex, "the GID index is {}, gid_tbl_len is {}", index, profile_.gid_tbl_len);
  if (const NetdevPort* netdev = netdev_at(port)) return netdev->gid(index);
  if (index >= profile_.gid_table.size()) return std::nullopt;
  return loopback_entry({index_, static_cast<uint8_t>(port)}, profile_.gid_table[index]);
}

std::vector<proto::Gid> Device::ip_addresses(uint32_t port) const {
  std::vector<proto::Gid> addresses;
  const auto add = [&](const proto::Gid& address) {
    if (std::ranges::find(addresses, address) == addresses.end()) addresses.push_back(address);
  };
  if (netdev_at(port) == nullptr) {
    check_port(port);
    for (const uint32_t index : {kLinkLocalIndex, kIpv4Index, kIpv6Index})
      add(engine::loopback_gid({index_, static_cast<uint8_t>(port)}, index));
    return addresses;
  }
  for (uint32_t index = 0; index < profile_.gid_tbl_len; ++index) {
    if (const auto entry = gid(port, index)) add(entry->gid);
  }
  return addresses;
}

std::string Device::filled_gids(uint32_t port) const {
  std::vector<uint32_t> indexes;
  for (uint32_t index = 0; index < profile_.gid_tbl_len; ++index) {
    if (gid(port, index)) indexes.push_back(index);
  }
  return indexes.empty() ? fmt::format("{} has no address", netdev_name(port))
                         : fmt::format("the filled GID indexes are {}", fmt::join(indexes, ", "));
}

std::string Device::advice_on_gids(uint32_t port, uint32_t in_use, const proto::Gid& destination) const {
  std::string table;
  std::optional<uint32_t> better;
  for (uint32_t index = 0; index < profile_.gid_tbl_len; ++index) {
    const auto entry = gid(port, index);
    if (!entry) continue;
    table += fmt::format("\n  GID {}: {}, RoCE v{}", index, entry->gid.text(), entry->roce_v1 ? 1 : 2);
    const bool routable = !entry->roce_v1 && !entry->gid.is_link_local();
    if (routable && (!better || (entry->gid.is_ipv4() == destination.is_ipv4() && !destination.is_link_local() &&
                                 gid(port, *better)->gid.is_ipv4() != destination.is_ipv4())))
      better = index;
  }
  if (better && gid(port, *better)->gid == gid(port, in_use)->gid && !gid(port, in_use)->roce_v1) {
    return fmt::format(
        "the destination is the one to change{}\n  fix: have the peer give an {} RoCE v2 GID, as its own GID {} may be",
        table, gid(port, in_use)->gid.is_ipv4() ? "IPv4" : "IPv6", in_use);
  }
  return (better ? fmt::format("GID {} would work, chosen at both ends", *better) : "no GID is routable") + table;
}

Endpoint Device::port_with(const proto::Gid& address) const {
  if (const auto port = engine::loopback_port_with(as_ip_address(address))) return *port;
  return !address.is_multicast() && link::is_own_address(address) ? engine::kNetdevPort : Endpoint{};
}

engine::Route Device::route_by_lid(const ibv_ah_attr& address) const {
  if (is_efa()) refuse(rule::kGrhRequired, "ah_attr.is_global is 0, and EFA knows a peer only by its GID");
  if (!is_infiniband()) {
    refuse(rule::kGrhRequired, "ah_attr.is_global is 0 on an Ethernet port, where LIDs mean nothing; {}",
           filled_gids(address.port_num));
  }
  if (profile_.grh_required) {
    refuse(rule::kGrhRequired, "ah_attr.is_global is 0, and the port's flags have IBV_QPF_GRH_REQUIRED; {}",
           filled_gids(address.port_num));
  }

  const Endpoint from{index_, address.port_num};
  const Endpoint to = engine::port_with_lid(address.dlid);
  return {.header = {engine::loopback_gid(from, kLinkLocalIndex), engine::loopback_gid(to, kLinkLocalIndex), 0, 0,
                     link::kDefaultHopLimit},
          .from = from,
          .to = to,
          .infiniband = true,
          .by_lid = true,
          .service_level = address.sl};
}

engine::Route Device::resolve(const ibv_ah_attr& address) const {
  check_port(address.port_num);
  if (address.is_global == 0) return route_by_lid(address);
  const ibv_global_route& grh = address.grh;
  const Endpoint from{index_, address.port_num};
  auto source = gid(from.port, grh.sgid_index);
  if (!source) {
    refuse(rule::kGidEmpty, "GID {} is empty; {}{}", grh.sgid_index, filled_gids(from.port),
           netdev_at(from.port) != nullptr ? netdev_at(from.port)->history_of(grh.sgid_index) : "");
  }
  source->gid = as_ip_address(source->gid);
  const proto::Gid destination = as_ip_address(std::bit_cast<proto::Gid>(grh.dgid));
  if (!destination.is_multicast() && source->gid.is_ipv4() != destination.is_ipv4()) {
    if (is_roce() || netdev_at(from.port) != nullptr) {
      refuse(rule::kGidFamily, "GID {} is {}, the destination is {}; {}", grh.sgid_index, source->gid.text(),
             destination.text(), advice_on_gids(from.port, grh.sgid_index, destination));
    }
    // Only RoCE's GIDs have a family.
    source->gid = engine::loopback_gid(from, destination.is_ipv4() ? kIpv4Index : kLinkLocalIndex);
  }
  const auto vlan_tag = static_cast<uint16_t>(source->vlan == 0 ? 0 : (address.sl & 7) << 13 | source->vlan);
  // As Linux resolves the peer's MAC address, it replaces the hop limit with that of the route.
  const bool is_routed = is_roce() && !destination.is_multicast() && !(source->roce_v1 && destination.is_link_local());
  const uint8_t hop_limit = is_routed ? link::kDefaultHopLimit : grh.hop_limit;
  return {.header = {source->gid, destination, grh.flow_label, grh.traffic_class, hop_limit, source->roce_v1},
          .from = from,
          .to = port_with(destination),
          .vlan_tag = vlan_tag,
          .infiniband = is_infiniband(),
          .service_level = address.sl};
}

// Linux asks for the peer's MAC address during the call, and gives up when nobody answers.
void Device::check_reachable(const ibv_ah_attr& address, const engine::Route& route) const {
  const auto& [source, destination] = std::pair{route.header.source, route.header.destination};
  if (is_efa() && (destination.is_multicast() || destination == proto::Gid{}))
    refuse(rule::kGidUnreachable, "{} is no EFA's address\n  fix: give the GID that ibv_query_gid gives the peer",
           destination.text());
  if ((!is_roce() && !is_efa()) || destination.is_multicast() || profile_.ignores(rule::kGidUnreachable)) return;
  if (route.header.is_grh && destination.is_link_local()) return;  // The MAC address is read out of the GID.
  const bool leaves_its_link = source.is_link_local() && !destination.is_link_local();
  if (!leaves_its_link && (route.is_local() || netdev_at(address.port_num) != nullptr)) return;
  const bool source_is_at_fault = !is_efa() && (source.is_link_local() || route.header.is_grh);
  refuse(rule::kGidUnreachable, "nothing answers for {} from GID {} ({}); {}", destination.text(),
         address.grh.sgid_index, source.text(),
         source_is_at_fault ? advice_on_gids(address.port_num, address.grh.sgid_index, destination)
                            : "it is no address of this host, and without --netdev nothing leaves the host\n  fix: "
                              "check the destination GID; to reach another host, add --netdev");
}

ibv_ah_attr Device::reply_address(uint8_t port, const ibv_wc& wc, const ibv_grh* grh) const {
  ibv_ah_attr address{};
  address.dlid = wc.slid;
  address.sl = wc.sl;
  address.src_path_bits = wc.dlid_path_bits;
  address.port_num = port;
  if ((wc.wc_flags & IBV_WC_GRH) == 0) return address;

  const auto header = grh == nullptr
                          ? std::nullopt
                          : proto::decode_network_header(*reinterpret_cast<const proto::NetworkHeaderBytes*>(grh));
  if (!header) refuse(rule::kGidUnknown, "the buffer holds neither an IPv4 nor an IPv6 header");
  const bool any_gid_serves = !is_roce() && port_with(header->destination) == Endpoint{index_, port};
  for (uint32_t index = 0; index < profile_.gid_tbl_len; ++index) {
    const auto entry = gid(port, index);
    if (!entry || (!any_gid_serves && (entry->gid != header->destination || entry->roce_v1 != header->is_grh)))
      continue;
    address.is_global = 1;
    address.grh = {std::bit_cast<ibv_gid>(header->source), header->flow_label, static_cast<uint8_t>(index),
                   header->hop_limit, header->traffic_class};
    return address;
  }
  refuse(rule::kGidUnknown, "the message went to {}, which is no GID of port {}", header->destination.text(), port);
}

}  // namespace uroce::verbs
