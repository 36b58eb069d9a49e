// After a revocation: the wait until nobody can be using what was revoked. It concerns only those who are inside an
// epoch with that key or QP, and the copies that they have left in our rings.
#pragma once

#include <vector>

#include "engine/initiator.h"
#include "engine/peers.h"
#include "engine/ring_readers.h"

namespace uroce::engine {

class Grace {
 public:
  // Call after revoking: later epochs cannot have seen it.
  Grace(const Process& self, Peers& peers, RingReaders& rings, Scope scope);

  // Never waits. Says, once, if this has gone on for long.
  bool has_ended(std::string_view what_waits) noexcept;

 private:
  struct Reader {
    const shm::ReaderEpoch* epoch;
    uint64_t word;
  };
  bool is_concerned(const Reader& reader) const;
  void complain(ProcessId holder, std::string_view what_waits) const;

  Peers* peers_;
  RingReaders* rings_;
  Scope scope_;
  std::vector<Reader> readers_;
  std::optional<Instant> began_;
  Instant next_look_for_deaths_{};
  bool complained_ = false;
};

// Calls `visit` with each epoch record of a process that some shard is inside, and its word.
template <class Callback>
void for_each_reader(const Process& process, Callback visit) {
  shm::Header& header = process.header();
  for (size_t peer_id = 0; peer_id < kPeerIdCount; ++peer_id) {
    for (uint32_t shards = header.shards_in_use[peer_id]; shards != 0; shards &= shards - 1) {
      shm::ReaderEpoch& epoch = header.epochs[peer_id][std::countr_zero(shards)];
      if (const uint64_t word = epoch.word; is_inside(word) && index_of(peer_id_of(process_of(word))) == peer_id)
        visit(epoch, word);
    }
  }
}

}  // namespace uroce::engine
