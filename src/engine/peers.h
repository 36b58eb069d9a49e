// The processes that this one sends to.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "engine/node.h"
#include "progress/progress_thread.h"

namespace uroce::engine {

// Differs between any two builds whose shared memory might.
extern const uint64_t kBuildId;

struct Contact {
  Node* node;    // Usable while the caller holds a stripe lock or the control lock.
  bool pending;  // With no node: the process exists, but has yet to answer.
};

class Peers : Immovable {
 public:
  // `on_change` runs on the progress thread after a peer answers, rings or leaves. It must pass through every
  // stripe lock, since a peer that left is freed when it returns.
  Peers(Node& self, progress::ProgressThread& progress, std::function<void()> on_change);

  // Never blocks.
  Contact reach(Slot slot) noexcept {
    Node* node = nodes_[index_of(slot)].load(std::memory_order_acquire);
    if (node != nullptr && node->alive()) [[likely]]
      return {node, false};
    return dial(slot);
  }

  // For a walk over all slots: dials an empty one only the first time, or when `visited_us` says to look again.
  // A process that joins a multicast group visits everyone, so no member is missed.
  Contact reach_if_listed(Slot slot, bool visited_us) noexcept {
    std::atomic<bool>& vacant = found_vacant_[index_of(slot)];
    if (vacant && !visited_us) return {};
    const Contact contact = reach(slot);
    vacant = contact.node == nullptr && !contact.pending;
    return contact;
  }

 private:
  struct Link {
    Slot slot;
    Fd socket;
    std::unique_ptr<Node> node;
  };

  Contact dial(Slot slot) noexcept;
  void on_readable(Link& link);
  bool accept_greeting(Link& link);

  Slot own_slot_;
  progress::ProgressThread& progress_;
  std::function<void()> on_change_;
  std::array<std::atomic<Node*>, kSlotCount> nodes_{};
  std::array<std::atomic<bool>, kSlotCount> found_vacant_{};
  Spinlock lock_;
  std::array<Link*, kSlotCount> links_{};  // Each is owned by its socket's handler.
  std::array<Instant, kSlotCount> shunned_until_{};
};

}  // namespace uroce::engine
