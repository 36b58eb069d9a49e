#include "verbs/device.h"

#include <fmt/format.h>

#include <bit>

#include "diag/explain.h"
#include "net/interface.h"
#include "nic/loopback.h"
#include "verbs/sysfs.h"

namespace uroce::verbs {
namespace {

ibv_mtu mtu_within(uint32_t bytes) { return static_cast<ibv_mtu>(std::bit_width(std::max(bytes, 256U) / 256)); }

template <class... Args>
void set_text(std::span<char> field, fmt::format_string<Args...> text, Args&&... args) {
  fmt::format_to_n(field.data(), field.size() - 1, text, std::forward<Args>(args)...);
}

}  // namespace

Quota::Quota(uint64_t& used, uint64_t limit, const char* limit_name, uint64_t amount) : used_(used), amount_(amount) {
  if (limit == 0) refuse(rule::kUnsupported, "{} is 0 on this device", limit_name);
  if (amount > limit - used) refuse(rule::kObjectLimit, "{} is {}, and {} are in use", limit_name, limit, used);
  used += amount;
}

Device::Device(uint8_t index, const Settings& settings) : ibv_device{}, profile_(settings.profile), index_(index) {
  const std::string& device_name = settings.device_names.at(index);
  if (index == nic::kNetdevPort.device && !settings.wire.netdev.empty())
    netdev_.emplace(settings.wire, profile_.gid_tbl_len);
  node_type = IBV_NODE_CA;
  transport_type = IBV_TRANSPORT_IB;
  set_text(name, "{}", device_name);
  set_text(dev_name, "uverbs{}", index);
  set_text(dev_path, "{}/uverbs{}", kVerbsClassPath, index);
  set_text(ibdev_path, "{}/{}", kClassPath, device_name);
}

uint64_t Device::guid() const { return 0x0275'72ff'fe00'0001 | uint64_t{index_} << 8; }

ibv_mtu Device::max_mtu() const { return mtu_within(profile_.max_mtu); }

ibv_mtu Device::active_mtu(uint32_t port) const {
  return netdev_at(port) == nullptr ? max_mtu() : std::min(max_mtu(), mtu_within(netdev_at(port)->largest_payload()));
}

void Device::check_port(uint32_t port) const {
  if (port < 1 || port > profile_.phys_port_cnt)
    refuse(rule::kPortNumber, "the port is {}, phys_port_cnt is {}", port, profile_.phys_port_cnt);
}

std::optional<GidEntry> Device::gid(uint32_t port, uint32_t index) const {
  check_port(port);
  if (index >= profile_.gid_tbl_len)
    refuse(rule::kGidIndex, "the GID index is {}, gid_tbl_len is {}", index, profile_.gid_tbl_len);
  if (const NetdevPort* netdev = netdev_at(port)) return netdev->gid(index);
  if (index >= nic::kLoopbackGids) return std::nullopt;
  return GidEntry{nic::loopback_gid({index_, static_cast<uint8_t>(port)}, index)};
}

std::vector<wire::Gid> Device::ip_addresses(uint32_t port) const {
  std::vector<wire::Gid> addresses;
  for (uint32_t index = 0; index < profile_.gid_tbl_len; ++index) {
    if (const auto entry = gid(port, index); entry && std::ranges::find(addresses, entry->gid) == addresses.end())
      addresses.push_back(entry->gid);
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

Endpoint Device::port_with(const wire::Gid& address) const {
  if (const auto port = nic::loopback_port_with(address)) return *port;
  return !address.is_multicast() && net::is_own_address(address) ? nic::kNetdevPort : Endpoint{};
}

Pkey Device::pkey(uint32_t port, uint32_t index) const {
  check_port(port);
  if (index >= profile_.max_pkeys)
    refuse(rule::kPkeyIndex, "the P_Key index is {}, pkey_tbl_len is {}", index, profile_.max_pkeys);
  // The default partition as a full and as a limited member, then one further partition per entry.
  constexpr std::array<uint16_t, 2> kDefault{0xffff, 0x7fff};
  return Pkey{index < kDefault.size() ? kDefault.at(index) : static_cast<uint16_t>(0x8000 + index - 1)};
}

nic::Route Device::resolve(const ibv_ah_attr& address) const {
  check_port(address.port_num);
  if (address.is_global == 0) {
    refuse(rule::kGrhRequired, "ah_attr.is_global is 0 on an Ethernet port, where LIDs mean nothing; {}",
           filled_gids(address.port_num));
  }
  const ibv_global_route& grh = address.grh;
  const auto source = gid(address.port_num, grh.sgid_index);
  if (!source) refuse(rule::kGidIndex, "GID {} is empty; {}", grh.sgid_index, filled_gids(address.port_num));
  const auto destination = std::bit_cast<wire::Gid>(grh.dgid);
  if (!destination.is_multicast() && source->gid.is_ipv4() != destination.is_ipv4()) {
    refuse(rule::kGidFamily, "GID {} is {}, the destination is {}", grh.sgid_index, source->gid.text(),
           destination.text());
  }
  const auto vlan_tag = static_cast<uint16_t>(source->vlan == 0 ? 0 : (address.sl & 7) << 13 | source->vlan);
  return {{source->gid, destination, grh.flow_label, grh.traffic_class, grh.hop_limit, source->roce_v1},
          {index_, address.port_num},
          port_with(destination),
          vlan_tag};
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
                          : wire::decode_network_header(*reinterpret_cast<const wire::NetworkHeaderBytes*>(grh));
  if (!header) refuse(rule::kGidUnknown, "the buffer holds neither an IPv4 nor an IPv6 header");
  for (uint32_t index = 0; index < profile_.gid_tbl_len; ++index) {
    const auto entry = gid(port, index);
    if (!entry || entry->gid != header->destination || entry->roce_v1 != header->is_grh) continue;
    address.is_global = 1;
    address.grh = {std::bit_cast<ibv_gid>(header->source), header->flow_label, static_cast<uint8_t>(index),
                   header->hop_limit, header->traffic_class};
    return address;
  }
  refuse(rule::kGidUnknown, "the message went to {}, which is no GID of port {}", header->destination.text(), port);
}

}  // namespace uroce::verbs
