// The processes that this one sends to.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "engine/process.h"
#include "progress/engine_thread.h"

namespace uroce::engine {

// Differs between any two builds whose shared memory might.
extern const uint64_t kBuildId;

struct Contact {
  Process* process;  // Usable while the caller holds a shard lock or the control lock.
  bool pending;      // With no node: the process exists, but has yet to answer.
};

class Peers : Immovable {
 public:
  // `on_change` runs on the engine thread after a peer answers, rings or leaves. It must pass through every
  // shard lock, since a peer that left is freed when it returns.
  Peers(Process& self, progress::EngineThread& progress, std::function<void()> on_change);

  // Never blocks.
  Contact reach(PeerId peer_id) noexcept {
    Process* process = processes_[index_of(peer_id)].load(std::memory_order_acquire);
    if (process != nullptr && process->alive()) [[likely]]
      return {process, false};
    return dial(peer_id);
  }

  // For a walk over all slots: dials an empty one only the first time, or when `visited_us` says to look again.
  // A process that joins a multicast group visits everyone, so no member is missed.
  Contact reach_if_listed(PeerId peer_id, bool visited_us) noexcept {
    std::atomic<bool>& vacant = found_vacant_[index_of(peer_id)];
    if (vacant && !visited_us) return {};
    const Contact contact = reach(peer_id);
    vacant = contact.process == nullptr && !contact.pending;
    return contact;
  }

 private:
  struct Link {
    PeerId peer_id;
    Fd socket;
    std::unique_ptr<Process> process;
  };

  Contact dial(PeerId peer_id) noexcept;
  void on_readable(Link& link);
  bool accept_greeting(Link& link);

  PeerId own_peer_id_;
  progress::EngineThread& progress_;
  std::function<void()> on_change_;
  std::array<std::atomic<Process*>, kPeerIdCount> processes_{};
  std::array<std::atomic<bool>, kPeerIdCount> found_vacant_{};
  Spinlock lock_;
  std::array<Link*, kPeerIdCount> links_{};  // Each is owned by its socket's handler.
  std::array<Instant, kPeerIdCount> shunned_until_{};
};

}  // namespace uroce::engine
