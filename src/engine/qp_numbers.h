// Each device has its own QP numbers. The top byte of one is a peer id, which leads to its process with no look-up,
// so a process that needs more than 65,534 on one device takes another peer id. The next two bits are its wire shard.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "base/ids.h"
#include "base/index_pool.h"
#include "base/system.h"
#include "diag/explain.h"

namespace uroce::engine {

// The last index would make the multicast QP number under the last peer id.
inline constexpr uint32_t kLastQueueIndex = 0xfffe;

class QpNumbers : Immovable {
 public:
  QpNumbers(PeerId first, bool are_short, std::function<PeerId()> take_peer_id)
      : peer_ids_{first},
        block_shift_(are_short ? kShortQpBlockShift : kQpBlockShift),
        take_peer_id_(std::move(take_peer_id)) {}

  const std::vector<PeerId>& peer_ids() const { return peer_ids_; }

  // In another wire shard's block if that one's is full.
  QpId take(uint8_t device, size_t wire_shard) {
    std::vector<IndexPool>& pools = pools_.at(device);
    for (size_t place = 0;; ++place) {
      // libfabric finds a QP by the low bits of its number, so two of one process may not share them.
      if (place != 0 && block_shift_ == kShortQpBlockShift)
        refuse(rule::kObjectLimit, "whatever the NIC allows, uroce's own ceiling is {} QPs of one EFA in a process",
               numbers_per_peer_id());
      if (place == peer_ids_.size()) peer_ids_.push_back(take_peer_id_());
      while (pools.size() < (place + 1) * kWireShards) pools.push_back(pool_of(pools.size() % kWireShards));
      for (size_t tried = 0; tried < kWireShards; ++tried) {
        if (const auto index = pools[place * kWireShards + (wire_shard + tried) % kWireShards].take())
          return qp_id(device, QueueNumber{static_cast<uint32_t>(peer_ids_[place]) * numbers_per_peer_id() + *index});
      }
    }
  }
  void give_back(QpId qp) {
    const auto place = std::ranges::find(peer_ids_, qpn_of(qp).peer_id()) - peer_ids_.begin();
    pools_.at(device_of(qp))
        .at(place * kWireShards + qpn_of(qp).wire_shard())
        .give_back(qpn_of(qp).raw() % numbers_per_peer_id());
  }

 private:
  uint32_t numbers_per_peer_id() const { return kWireShards << block_shift_; }
  IndexPool pool_of(uint32_t wire_shard) const {
    const uint32_t least = block_shift_ == kShortQpBlockShift ? 0 : 1;
    return {std::max(wire_shard << block_shift_, least),
            std::min(((wire_shard + 1) << block_shift_) - 1, kLastQueueIndex), start_};
  }

  std::vector<PeerId> peer_ids_;
  int block_shift_;
  std::function<PeerId()> take_peer_id_;
  uint64_t start_ = random_bits();  // The same on each device, as two cards of one kind count alike.
  std::array<std::vector<IndexPool>, kMaxDevices> pools_;
};

}  // namespace uroce::engine
