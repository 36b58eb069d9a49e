// The peers' GIDs by their AH numbers, and which PDs hold an AH for each. A completion has room only for the number, so
// a sender that has no AH here is given one too. Any thread may call it.
#pragma once

#include <infiniband/verbs.h>

#include <map>
#include <vector>

#include "base/spinlock.h"
#include "engine/route.h"

namespace uroce::srd {

constexpr bool is_of_this_host(AhNumber number) { return static_cast<size_t>(number) < kMaxDevices; }

class AddressBook : Immovable {
 public:
  struct Peer {
    AhNumber number;
    bool has_ah;
  };

  AhNumber add(PdId pd, const engine::Route& route, ibv_ah* ah);
  // True if that was the PD's last for that number.
  bool remove(PdId pd, AhNumber number, const ibv_ah* ah);
  // Null if the PD has none.
  ibv_ah* find(PdId pd, AhNumber number) const;
  // A bit for each of this host's.
  uint16_t devices_with_ah(PdId pd) const;

  // The sender of a packet. `header` is as the programs see it.
  Peer identify(PdId pd, const proto::NetworkHeader& header);
  // Of another host.
  proto::Gid gid_of(AhNumber number) const;

 private:
  // A copy ring's entry has 12 bits for a number.
  static constexpr size_t kMostRemote = 4096 - kMaxDevices;
  struct Remote {
    proto::Gid gid;
    uint32_t handles;
  };

  AhNumber number_of_remote(const proto::Gid& gid) UROCE_REQUIRES(lock_);
  Remote& remote(AhNumber number) UROCE_REQUIRES(lock_) {
    return remotes_.at(static_cast<size_t>(number) - kMaxDevices);
  }

  mutable Spinlock lock_;
  std::map<std::array<uint8_t, 16>, AhNumber> numbers_ UROCE_GUARDED_BY(lock_);
  std::vector<Remote> remotes_ UROCE_GUARDED_BY(lock_);
  size_t next_to_reuse_ UROCE_GUARDED_BY(lock_) = 0;
  std::multimap<std::pair<PdId, AhNumber>, ibv_ah*> handles_ UROCE_GUARDED_BY(lock_);
};

}  // namespace uroce::srd
