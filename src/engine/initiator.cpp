#include "engine/initiator.h"

namespace uroce::engine {

Initiator::Initiator(Process& process, Shard shard) noexcept
    : process_(process),
      epoch_(process.header().epochs[index_of(peer_id_of(process.own_side().id))][index_of(shard)]),
      own_bits_(uint64_t{static_cast<uint32_t>(process.own_side().id)} << 32 | shm::ReaderEpoch::kInside),
      shard_(shard),
      ring_(process, shard) {
  shm::Header& header = process.header();
  header.shards_in_use[index_of(peer_id_of(process.own_side().id))] |= 1U << index_of(shard);
  // Our peer id's last holder died here, and we are about to erase the sign of that.
  if (is_inside(epoch_.word)) {
    header.initiator_died_inside = 1;
    process.ring_doorbell();
  }
}

void Initiator::defer_signal(const InboxView& inbox) noexcept {
  if (unsignalled_ != nullptr) signal_deferred();
  unsignalled_ = inbox.shared_cq;
  unsignalled_address_ = inbox.cq;
  if (!process_.own_side().send_completes_first) signal_deferred();
}

void Initiator::signal_deferred() noexcept {
  signal_cq_event(process_, unsignalled_address_, *std::exchange(unsignalled_, nullptr));
}

}  // namespace uroce::engine
