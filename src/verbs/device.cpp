#include "verbs/device.h"

#include <fmt/format.h>

#include <bit>

#include "diag/explain.h"
#include "verbs/sysfs.h"

namespace uroce::verbs {
namespace {

constexpr uint32_t kFilledGids = 4;

// Every port has addresses of its own, which any process can compute. Scripts hard-code the IPv4 GID as
// index 1 (rxe) or index 3 (ConnectX), so it is at both.
wire::Gid gid_at(Endpoint port, uint32_t index) {
  if (index == 0) return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0x75, 0x72, 0xff, 0xfe, 0, port.device, port.port}};
  if (index == 2) return {{0xfd, 0x75, 0x72, 0x6f, 0x63, 0x65, 0, 0, 0, 0, 0, 0, 0, 0, port.device, port.port}};
  return wire::Gid::from_ipv4(std::array<uint8_t, 4>{127, port.device, static_cast<uint8_t>(port.port - 1), 1});
}

Endpoint port_with(const wire::Gid& gid) {
  const Endpoint candidate = gid.is_ipv4() ? Endpoint{gid.bytes[13], static_cast<uint8_t>(gid.bytes[14] + 1)}
                                           : Endpoint{gid.bytes[14], gid.bytes[15]};
  for (uint32_t index = 0; index < kFilledGids; ++index) {
    if (gid_at(candidate, index) == gid) return candidate;
  }
  return {};
}

template <size_t kSize, class... Args>
void set_text(char (&field)[kSize], fmt::format_string<Args...> text,
              Args&&... args) {  // NOLINT(modernize-avoid-c-arrays)
  fmt::format_to_n(field, kSize - 1, text, std::forward<Args>(args)...);
}

}  // namespace

Quota::Quota(uint64_t& used, uint64_t limit, const char* limit_name, uint64_t amount) : used_(used), amount_(amount) {
  if (limit == 0) refuse(rule::kUnsupported, "{} is 0 on this device", limit_name);
  if (amount > limit - used) refuse(rule::kObjectLimit, "{} is {}, and {} are in use", limit_name, limit, used);
  used += amount;
}

Device::Device(uint8_t index, const std::string& device_name, const Profile& profile)
    : ibv_device{}, profile_(profile), index_(index) {
  node_type = IBV_NODE_CA;
  transport_type = IBV_TRANSPORT_IB;
  set_text(name, "{}", device_name);
  set_text(dev_name, "uverbs{}", index);
  set_text(dev_path, "{}/uverbs{}", kVerbsClassPath, index);
  set_text(ibdev_path, "{}/{}", kClassPath, device_name);
}

uint64_t Device::guid() const { return 0x0275'72ff'fe00'0001 | uint64_t{index_} << 8; }

ibv_mtu Device::active_mtu() const { return static_cast<ibv_mtu>(std::countr_zero(profile_.max_mtu / 128)); }

void Device::check_port(uint32_t port) const {
  if (port < 1 || port > profile_.phys_port_cnt)
    refuse(rule::kPortNumber, "the port is {}, phys_port_cnt is {}", port, profile_.phys_port_cnt);
}

std::optional<wire::Gid> Device::gid(uint32_t port, uint32_t index) const {
  check_port(port);
  if (index >= profile_.gid_tbl_len)
    refuse(rule::kGidIndex, "the GID index is {}, gid_tbl_len is {}", index, profile_.gid_tbl_len);
  if (index >= kFilledGids) return std::nullopt;
  return gid_at({index_, static_cast<uint8_t>(port)}, index);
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
    refuse(rule::kGrhRequired,
           "ah_attr.is_global is 0 on an Ethernet port, where LIDs mean nothing; GID indexes 0 to {} work",
           kFilledGids - 1);
  }
  const ibv_global_route& grh = address.grh;
  const auto source = gid(address.port_num, grh.sgid_index);
  if (!source) refuse(rule::kGidIndex, "GID {} is empty; 0 to {} are filled", grh.sgid_index, kFilledGids - 1);
  const auto destination = std::bit_cast<wire::Gid>(grh.dgid);
  if (!destination.is_multicast() && source->is_ipv4() != destination.is_ipv4()) {
    refuse(rule::kGidFamily, "GID {} is {}, the destination is {}", grh.sgid_index, source->text(), destination.text());
  }
  return {{*source, destination, grh.flow_label, grh.traffic_class, grh.hop_limit},
          {index_, address.port_num},
          port_with(destination)};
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
  for (uint32_t index = 0; index < kFilledGids; ++index) {
    if (gid(port, index) != header->destination) continue;
    address.is_global = 1;
    address.grh = {std::bit_cast<ibv_gid>(header->source), header->flow_label, static_cast<uint8_t>(index),
                   header->hop_limit, header->traffic_class};
    return address;
  }
  refuse(rule::kGidUnknown, "the message went to {}, which is no GID of port {}", header->destination.text(), port);
}

}  // namespace uroce::verbs
