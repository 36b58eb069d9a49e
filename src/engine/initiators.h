// The processes that send to this one: letting them in, waiting them out, and noticing their death.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/process.h"
#include "progress/engine_thread.h"

namespace uroce::engine {

class Initiators : Immovable {
 public:
  struct Handlers {
    std::function<void()> on_ring;
    std::function<void(PeerId)> on_death_inside;  // The initiator may have left work half done.
  };

  // The visits that were under way at one moment.
  class Snapshot {
   public:
    bool all_left();

   private:
    friend class Initiators;
    struct Inside {
      PeerId peer_id;
      const ReaderEpoch* epoch;
      uint32_t passes;
    };
    std::vector<Inside> inside_;
  };

  // Each initiator is given `files`.
  Initiators(Process& self, Fd listener, std::vector<int> files, progress::EngineThread& progress, Handlers handlers);

  // Call after revoking something: later visits cannot have seen it.
  Snapshot snapshot() const;
  // Needs the control lock. False if a live initiator is still inside at the deadline.
  bool synchronize(Instant deadline);
  // Needs the control lock. Handles now the deaths inside that the engine thread has yet to notice.
  void reap_dead();

  bool has_visited(PeerId peer_id) const { return (ever_[index_of(peer_id) / 64] >> index_of(peer_id) % 64 & 1) != 0; }
  void ring(PeerId peer_id) const;

 private:
  struct Caller {
    Fd socket;
    PeerId peer_id = PeerId::kNone;
  };

  void accept_caller();
  void on_readable(Caller& caller);
  bool greet(Caller& caller);
  bool has_died(PeerId peer_id) const;
  void reap_peer(PeerId peer_id);

  Process& self_;
  Fd listener_;
  std::vector<int> files_;
  progress::EngineThread& progress_;
  Handlers handlers_;
  std::array<Caller*, kPeerIdCount> callers_{};  // Each is owned by its socket's handler.
  std::array<std::atomic<uint64_t>, kPeerIdCount / 64> ever_{};
};

}  // namespace uroce::engine
