// Each device has its own QP numbers. The top byte of one is a peer id, which leads to its process with no look-up,
// so a process that needs more than 65,534 on one device takes another peer id.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "base/ids.h"
#include "base/index_pool.h"
#include "base/system.h"

namespace uroce::engine {

// The last index would make the multicast QP number under the last peer id.
inline constexpr uint32_t kLastQueueIndex = 0xfffe;

class QpNumbers : Immovable {
 public:
  QpNumbers(PeerId first, std::function<PeerId()> take_peer_id)
      : peer_ids_{first}, take_peer_id_(std::move(take_peer_id)) {}

  const std::vector<PeerId>& peer_ids() const { return peer_ids_; }

  QpId take(uint8_t device) {
    std::vector<IndexPool>& pools = pools_.at(device);
    for (size_t place = 0;; ++place) {
      if (place == peer_ids_.size()) peer_ids_.push_back(take_peer_id_());
      if (place == pools.size()) pools.emplace_back(1, kLastQueueIndex, start_);
      if (const auto index = pools[place].take())
        return qp_id(device, {peer_ids_[place], static_cast<uint16_t>(*index)});
    }
  }
  void give_back(QpId qp) {
    const auto place = std::ranges::find(peer_ids_, qpn_of(qp).peer_id()) - peer_ids_.begin();
    pools_.at(device_of(qp)).at(place).give_back(qpn_of(qp).index());
  }

 private:
  std::vector<PeerId> peer_ids_;
  std::function<PeerId()> take_peer_id_;
  uint64_t start_ = random_bits();  // The same on each device, as two cards of one kind count alike.
  std::array<std::vector<IndexPool>, kMaxDevices> pools_;
};

}  // namespace uroce::engine
