#include "verbs/netdev_port.h"

#include "net/interface.h"
#include "wire/packet.h"

namespace uroce::verbs {

NetdevPort::NetdevPort(const WireSettings& settings, uint32_t table_length)
    : settings_(settings), table_(table_length) {
  refresh();
}

std::vector<ibv_event_type> NetdevPort::refresh() {
  const net::Interface interface = net::read_interface(name());
  std::vector<GidEntry> wanted;
  for (const uint16_t vlan : {uint16_t{0}, settings_.vlan}) {
    for (const bool roce_v1 : {false, true}) {
      for (const wire::Gid& address : interface.addresses) wanted.push_back({address, roce_v1, vlan});
    }
  }
  const auto before = table_;
  for (auto& slot : table_) {
    if (slot && std::ranges::find(wanted, *slot) == wanted.end()) slot.reset();
  }
  for (const GidEntry& entry : wanted) place(entry);

  std::vector<ibv_event_type> events;
  if (table_ != before) events.push_back(IBV_EVENT_GID_CHANGE);
  if (std::exchange(up_, interface.up) != interface.up)
    events.push_back(up_ ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  constexpr uint32_t kOverhead = 40 + 8 + wire::kMostHeaderBytes + wire::kIcrcBytes;
  largest_payload_ = std::max(interface.mtu, kOverhead) - kOverhead;
  return events;
}

// An entry never moves. The first four slots are kept for the kinds that loopback ports have there.
void NetdevPort::place(const GidEntry& entry) {
  if (std::ranges::find(table_, entry) != table_.end()) return;
  const size_t usual = entry.gid.is_ipv4() ? 1 : (entry.gid.is_link_local() ? 0 : 2);
  if (!entry.roce_v1 && entry.vlan == 0 && !table_[usual]) {
    table_[usual] = entry;
    if (usual == 1) table_[3] = entry;
  } else if (const auto free = std::find(table_.begin() + 4, table_.end(), std::nullopt); free != table_.end()) {
    *free = entry;
  }
}

}  // namespace uroce::verbs
