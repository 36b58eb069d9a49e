// A process as the data path sees it. This process is a Node too, so a QP reaches its neighbour as it would any peer.
#pragma once

#include "engine/segment.h"
#include "mem/address_space.h"
#include "shm/rendezvous.h"

namespace uroce::engine {

// While it lives, this thread's first ring of a peer waits. The peer could otherwise take our core, and its reply
// would complete before the request that it answers. No card shows that order, and tgt fails on it.
class LateBell : Immovable {
 public:
  LateBell() { current_ = this; }
  ~LateBell() {
    current_ = nullptr;
    if (bell_ != nullptr) [[unlikely]]
      shm::ring(*bell_);
  }

  // False if the caller must ring.
  static bool take(const Fd& bell) {
    if (current_ == nullptr || current_->bell_ != nullptr) return false;
    current_->bell_ = &bell;
    return true;
  }

 private:
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local LateBell* current_ = nullptr;
  const Fd* bell_ = nullptr;
};

class Node : Immovable {
 public:
  enum class Whose : uint8_t { kOurs, kPeers };
  struct Files {
    Fd arena;
    Fd memory;
  };

  Node(Whose whose, Slot slot, pid_t pid, const Fd& segment, Files files, const Fd& bell)
      : mapping_(Mapping::shared(segment.get(), kSegmentBytes)),
        bell_(bell),
        slot_(slot),
        ours_(whose == Whose::kOurs),
        memory_(pid, std::move(files.arena), std::move(files.memory), this->segment().files) {
    madvise(mapping_.data(), mapping_.size(), MADV_DONTDUMP);
  }

  Segment& segment() const { return *reinterpret_cast<Segment*>(mapping_.data()); }
  mem::AddressSpace& memory() { return memory_; }
  Slot slot() const { return slot_; }
  bool is_ours() const { return ours_; }
  bool alive() const { return segment().lifeline.alive(); }

  // Has the owner's progress thread look at an object.
  [[gnu::noinline]] void signal(Subject subject, uint16_t index) const {
    segment().attention.raise(subject, index);
    if (!LateBell::take(bell_)) shm::ring(bell_);
  }
  void raise_event(QpContext& qp, ibv_event_type event) const {
    qp.events.fetch_or(1U << event);
    signal(Subject::kQp, qp.qpn.index());
  }

 private:
  Mapping mapping_;
  const Fd& bell_;
  Slot slot_;
  bool ours_;
  mem::AddressSpace memory_;
};

// Who is at work: a process and the stripe whose lock it holds.
struct Visitor {
  Slot slot;
  Stripe stripe;
  Gate& gate_at(const Node& node) const { return node.segment().gates[index_of(slot)][static_cast<size_t>(stripe)]; }
  uint16_t gate_index() const { return static_cast<uint16_t>(index_of(slot) * kStripes + static_cast<size_t>(stripe)); }
};

// What a visitor finds valid during a visit stays usable until the visit ends: whoever revokes it waits for that.
class Visit : Immovable {
 public:
  Visit(const Node& node, Visitor visitor)
      : passes_(visitor.gate_at(node).passes), inside_(passes_.load(std::memory_order_relaxed) + 1) {
    passes_.exchange(inside_);  // A full fence: either we see the revocation, or the revoker sees us.
    admitted_ = !node.segment().paused.load();
  }
  ~Visit() { passes_.store(inside_ + 1, std::memory_order_release); }
  bool admitted() const { return admitted_; }

 private:
  std::atomic<uint32_t>& passes_;
  uint32_t inside_;
  bool admitted_;
};

}  // namespace uroce::engine
