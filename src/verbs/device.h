// A device and its ports: identity, state and addresses.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <bitset>
#include <optional>
#include <string>
#include <string_view>

#include "base/system.h"
#include "diag/explain.h"
#include "engine/route.h"
#include "profile/settings.h"
#include "verbs/netdev_port.h"
#include "verbs/quota.h"

namespace uroce::verbs {

// An iWARP port has no LIDs, so this one marks an address vector as librdmacm's.
inline constexpr uint16_t kLidFromCm = 0xffff;

class Device : public ibv_device, Immovable {
 public:
  Device(uint8_t index, const Settings& settings);

  const Profile& profile() const { return profile_; }
  Usage& usage() { return usage_; }
  uint8_t index() const { return index_; }
  uint64_t guid() const { return guid_; }
  bool is_iwarp() const { return profile_.transport == Fabric::kIwarp; }
  bool is_infiniband() const { return profile_.link_layer == LinkLayer::kInfiniBand; }
  bool is_efa() const { return profile_.is_efa(); }
  bool is_roce() const { return !is_iwarp() && !is_infiniband() && !is_efa(); }
  // What the device's clock shows at that time.
  uint64_t ticks_at(uint64_t nanoseconds) const;
  // Says so if the device's capabilities could not be read.
  void explain_fallback() const;
  ibv_mtu max_mtu() const;
  ibv_mtu active_mtu(uint32_t port) const;
  // The same, but on EFA, which cuts its messages to fit the interface whatever it reports.
  ibv_mtu packet_mtu(uint32_t port) const;
  bool is_up(uint32_t port) const {
    return !failed_ && !is_unplugged(port) && (netdev_at(port) == nullptr || netdev_at(port)->up());
  }
  std::string netdev_name(uint32_t port) const { return netdev_at(port) == nullptr ? "lo" : netdev_at(port)->name(); }
  std::vector<ibv_event_type> refresh_netdev(const std::set<uint32_t>& held = {}) {
    return netdev_ ? netdev_->refresh(held) : std::vector<ibv_event_type>{};
  }

  // By faults.
  void unplug(uint8_t port, bool unplugged) {
    unplugged_[port] = unplugged;
    times_unplugged_.at(port) += unplugged ? 1 : 0;
  }
  uint32_t times_unplugged(uint8_t port) const { return times_unplugged_.at(port); }
  bool is_unplugged(uint8_t port) const { return unplugged_[port]; }
  void fail() { failed_ = true; }
  bool has_failed() const { return failed_; }
  Status check_working() const;
  // In the child of a fork.
  void start_afresh();

  void check_port(uint32_t port) const;
  // 0 on Ethernet.
  uint16_t lid(uint32_t port) const;
  // Empty for an unused slot of the table.
  std::optional<GidEntry> gid(uint32_t port, uint32_t index) const;
  // Where the port takes UDP packets.
  std::vector<proto::Gid> ip_addresses(uint32_t port) const;
  Pkey pkey(uint32_t port, uint32_t index) const;

  // Nowhere if the address is not of this host.
  Endpoint port_with(const proto::Gid& address) const;
  engine::Route resolve(const ibv_ah_attr& address) const;
  // Refuses a route that the profile's NIC would find dead during the call.
  void check_reachable(const ibv_ah_attr& address, const engine::Route& route) const;
  ibv_ah_attr reply_address(uint8_t port, const ibv_wc& wc, const ibv_grh* grh) const;

 private:
  const NetdevPort* netdev_at(uint32_t port) const { return netdev_ && port == 1 ? &*netdev_ : nullptr; }

  engine::Route route_by_lid(const ibv_ah_attr& address) const;
  std::string filled_gids(uint32_t port) const;
  std::string advice_on_gids(uint32_t port, uint32_t in_use, const proto::Gid& destination) const;

  // Vendor libraries recognise their own devices by what follows ibv_device. Zeros make them decline.
  struct VendorFields {
    std::array<std::byte, 256> zeros{};
  } vendor_fields_;
  const Profile& profile_;
  const std::string& caps_fallback_;
  uint8_t index_;
  uint64_t guid_;
  Usage usage_{};
  std::bitset<256> unplugged_;
  std::array<uint32_t, 256> times_unplugged_{};
  std::atomic<bool> failed_ = false;
  std::optional<NetdevPort> netdev_;
};

}  // namespace uroce::verbs
