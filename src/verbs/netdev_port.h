// The port that --netdev puts on a network interface: its state, MTU and GID table follow the interface's.
#pragma once

#include <infiniband/verbs.h>

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "profile/settings.h"
#include "proto/gid.h"

namespace uroce::verbs {

struct GidEntry {
  proto::Gid gid;
  bool roce_v1 = false;
  uint16_t vlan = 0;
  bool operator==(const GidEntry&) const = default;
};

class NetdevPort {
 public:
  NetdevPort(const WireSettings& settings, const Profile& profile);

  // Reads the interface again, and returns the events that follow. `held` are the GID indexes that QPs were given.
  std::vector<ibv_event_type> refresh(const std::set<uint32_t>& held = {});
  // What became of the entry that an empty slot had, as lines of an explanation.
  std::string history_of(uint32_t index) const;

  const std::string& name() const { return settings_.netdev; }
  bool up() const { return up_; }
  uint32_t largest_payload() const { return largest_payload_; }
  const std::optional<GidEntry>& gid(uint32_t index) const { return table_.at(index); }

 private:
  void place(const GidEntry& entry, const std::set<uint32_t>& held);

  const WireSettings& settings_;
  bool roce_;
  std::vector<GidKind> layout_;
  std::vector<std::optional<GidEntry>> table_;
  std::map<uint32_t, GidEntry> removed_;
  bool up_ = false;
  uint32_t largest_payload_ = 0;
};

}  // namespace uroce::verbs
