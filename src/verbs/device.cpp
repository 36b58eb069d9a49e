#include "verbs/device.h"

#include <fmt/format.h>

#include <bit>

#include "base/checksum.h"
#include "diag/explain.h"
#include "engine/loopback.h"
#include "inspect/device/sysfs.h"
#include "inspect/fault/injector.h"
#include "link/interface.h"

namespace uroce::verbs {
namespace {

ibv_mtu mtu_within(uint32_t bytes) {
  return static_cast<ibv_mtu>(std::bit_width(std::clamp(bytes, 256U, 4096U) / 256));
}

// The interface's, or else a locally administered one that follows from the host's name.
uint64_t mac_of_host(const WireSettings& wire) {
  uint64_t mac = 0;
  for (const uint8_t byte : wire.netdev.empty() ? proto::Mac{} : link::read_interface(wire.netdev).mac)
    mac = mac << 8 | byte;
  if (mac != 0) return mac;
  std::array<char, 72> name{};
  gethostname(name.data(), name.size() - 1);
  return uint64_t{0x02} << 40 | Checksum{}.add_all(name).wide() >> 24;
}

// As RoCE cards make theirs: the halves of a MAC address around two bytes, which here tell a host's devices apart.
uint64_t guid_of(uint8_t index, const WireSettings& wire) {
  const uint64_t mac = mac_of_host(wire) ^ uint64_t { 0x02 } << 40;
  return mac >> 24 << 40 | uint64_t{0xfffeU - index} << 24 | (mac & 0xff'ffff);
}

template <class... Args>
void set_text(std::span<char> field, fmt::format_string<Args...> text, Args&&... args) {
  fmt::format_to_n(field.data(), field.size() - 1, text, std::forward<Args>(args)...);
}

}  // namespace

Device::Device(uint8_t index, const Settings& settings)
    : ibv_device{},
      profile_(settings.profile),
      caps_fallback_(settings.caps_fallback),
      index_(index),
      guid_(guid_of(index, settings.wire)) {
  const std::string& device_name = settings.device_names.at(index);
  if (index == engine::kNetdevPort.device && !settings.wire.netdev.empty()) netdev_.emplace(settings.wire, profile_);
  node_type = is_efa() ? IBV_NODE_UNSPECIFIED : (is_iwarp() ? IBV_NODE_RNIC : IBV_NODE_CA);
  transport_type = is_efa() ? IBV_TRANSPORT_UNSPECIFIED : (is_iwarp() ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB);
  set_text(name, "{}", device_name);
  set_text(dev_name, "uverbs{}", index);
  set_text(dev_path, "{}/uverbs{}", kVerbsClassPath, index);
  set_text(ibdev_path, "{}/{}", kClassPath, device_name);
}

uint64_t Device::ticks_at(uint64_t nanoseconds) const {
  constexpr uint64_t kPerMillisecond = 1'000'000;
  const uint64_t kilohertz = profile_.hca_core_clock != 0 ? profile_.hca_core_clock : kPerMillisecond;
  return (nanoseconds / kPerMillisecond * kilohertz + nanoseconds % kPerMillisecond * kilohertz / kPerMillisecond) &
         profile_.completion_timestamp_mask;
}

Status Device::check_working() const {
  return failed_ ? reject(rule::kDeviceFailed, "{} has had a fatal error (injected)", std::string_view{name})
                 : Status{};
}

void Device::start_afresh() {
  std::construct_at(&usage_);  // Its descriptor is closed already.
  unplugged_.reset();
  times_unplugged_ = {};
  failed_ = false;
}

void Device::explain_fallback() const {
  if (caps_fallback_.empty()) return;
  fault::injector().note_fired(fault::Kind::kCapsQuery);
  explain(reject(rule::kCapsQuery, "{}", std::string_view{caps_fallback_}),
          "the capability query failed (injected), so {} opened with its driver's defaults", std::string_view{name});
}

ibv_mtu Device::max_mtu() const { return mtu_within(profile_.max_mtu); }

ibv_mtu Device::active_mtu(uint32_t port) const {
  return is_efa() ? mtu_within(profile_.active_mtu) : packet_mtu(port);
}

ibv_mtu Device::packet_mtu(uint32_t port) const {
  return netdev_at(port) == nullptr ? mtu_within(profile_.active_mtu)
                                    : std::min(max_mtu(), mtu_within(netdev_at(port)->largest_payload()));
}

void Device::check_port(uint32_t port) const {
  if (port < 1 || port > profile_.phys_port_cnt)
    refuse(rule::kPortNumber, "the port is {}, phys_port_cnt is {}", port, profile_.phys_port_cnt);
}

Pkey Device::pkey(uint32_t port, uint32_t index) const {
  check_port(port);
  // A port that shows no table is still in the default partition.
  if (index >= std::max(profile_.pkey_tbl_len, 1U))
    refuse(rule::kPkeyIndex, "the P_Key index is {}, pkey_tbl_len is {}", index, profile_.pkey_tbl_len);
  // The default partition as a full and as a limited member, then one further partition per entry.
  constexpr std::array<uint16_t, 2> kDefault{0xffff, 0x7fff};
  return Pkey{index < kDefault.size() ? kDefault.at(index) : static_cast<uint16_t>(0x8000 + index - 1)};
}

}  // namespace uroce::verbs
