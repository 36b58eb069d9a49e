#include "verbs/netdev_port.h"

#include <fmt/format.h>

#include "link/interface.h"
#include "proto/packet.h"

namespace uroce::verbs {

namespace {

GidKind kind_of(const GidEntry& entry) {
  using enum GidKind;
  if (entry.gid.is_ipv4()) return entry.roce_v1 ? kIpv4V1 : kIpv4;
  if (entry.gid.is_link_local()) return entry.roce_v1 ? kLinkLocalV1 : kLinkLocal;
  return entry.roce_v1 ? kIpv6V1 : kIpv6;
}

}  // namespace

// Packets between hosts are RoCE under every profile, so there the first GID has to be an IP address.
NetdevPort::NetdevPort(const WireSettings& settings, const Profile& profile)
    : settings_(settings),
      roce_(profile.transport != Fabric::kIwarp && profile.link_layer == LinkLayer::kEthernet),
      layout_(roce_ ? profile.gid_table : std::vector{GidKind::kIpv4}),
      table_(profile.gid_tbl_len) {
  refresh();
}

std::vector<ibv_event_type> NetdevPort::refresh(const std::set<uint32_t>& held) {
  const link::Interface interface = link::read_interface(name());
  std::vector<GidEntry> wanted;
  for (const uint16_t vlan : {uint16_t{0}, settings_.vlan}) {
    for (const bool roce_v1 : {false, true}) {
      if (!roce_ && (roce_v1 || vlan != 0)) continue;
      for (const proto::Gid& address : interface.addresses) wanted.push_back({address, roce_v1, vlan});
    }
  }
  const auto before = table_;
  for (uint32_t index = 0; index < table_.size(); ++index) {
    std::optional<GidEntry>& entry = table_[index];
    if (!entry || std::ranges::find(wanted, *entry) != wanted.end()) continue;
    removed_[index] = *entry;
    entry.reset();
  }
  for (const GidEntry& entry : wanted) place(entry, held);

  std::vector<ibv_event_type> events;
  if (table_ != before) events.push_back(IBV_EVENT_GID_CHANGE);
  if (std::exchange(up_, interface.up) != interface.up)
    events.push_back(up_ ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  constexpr uint32_t kOverhead = 40 + 8 + proto::kMostHeaderBytes + proto::kIcrcBytes;
  largest_payload_ = std::max(interface.mtu, kOverhead) - kOverhead;
  return events;
}

std::string NetdevPort::history_of(uint32_t index) const {
  const auto former = removed_.find(index);
  if (former == removed_.end()) return {};
  const auto now = std::ranges::find(table_, former->second);
  return fmt::format(
      "\n  it was {}, which left {}{}\n  fix: look the index up again after IBV_EVENT_GID_CHANGE",
      former->second.gid.text(), name(),
      now == table_.end() ? "" : fmt::format(" and has come back, moved to GID {}", now - table_.begin()));
}

// An entry stays where it is for as long as its address does. The first slots are kept for the kinds that the profile
// has there. Linux gives no slot out again while a QP holds it.
void NetdevPort::place(const GidEntry& entry, const std::set<uint32_t>& held) {
  if (std::ranges::find(table_, entry) != table_.end()) return;
  bool placed = false;
  for (uint32_t index = 0; index < table_.size(); ++index) {
    const bool suits = index < layout_.size() ? layout_[index] == kind_of(entry) && entry.vlan == 0 : !placed;
    if (!suits || table_[index] || held.contains(index)) continue;
    table_[index] = entry;
    placed = true;
  }
}

}  // namespace uroce::verbs
