// A process as the data path sees it. This process is a Process too, so a QP reaches its neighbour as it would any
// peer.
#pragma once

#include "engine/layout.h"
#include "mem/address_space.h"
#include "shm/rendezvous.h"

namespace uroce::engine {

// While it lives, this thread's first ring of a peer waits. The peer could otherwise take our core, and its reply
// would complete before the request that it answers. No card shows that order, and tgt fails on it.
class DeferredDoorbell : Immovable {
 public:
  DeferredDoorbell() { current_ = this; }
  ~DeferredDoorbell() {
    current_ = nullptr;
    if (doorbell_ != nullptr) [[unlikely]]
      shm::ring(*doorbell_);
  }

  // False if the caller must ring.
  static bool take(const Fd& doorbell) {
    if (current_ == nullptr || current_->doorbell_ != nullptr) return false;
    current_->doorbell_ = &doorbell;
    return true;
  }

 private:
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local DeferredDoorbell* current_ = nullptr;
  const Fd* doorbell_ = nullptr;
};

class Process : Immovable {
 public:
  enum class Whose : uint8_t { kOurs, kPeers };
  struct Files {
    Fd arena;
    Fd memory;
  };

  Process(Whose whose, PeerId peer_id, pid_t pid, const Fd& shared, Files files, const Fd& doorbell)
      : mapping_(Mapping::shared(shared.get(), kSegmentBytes)),
        doorbell_(doorbell),
        peer_id_(peer_id),
        ours_(whose == Whose::kOurs),
        memory_(pid, std::move(files.arena), std::move(files.memory), this->shared().files) {
    madvise(mapping_.data(), mapping_.size(), MADV_DONTDUMP);
  }

  SharedMemory& shared() const { return *reinterpret_cast<SharedMemory*>(mapping_.data()); }
  mem::AddressSpace& memory() { return memory_; }
  PeerId peer_id() const { return peer_id_; }
  bool is_ours() const { return ours_; }
  bool alive() const { return shared().lifeline.alive(); }

  // Has the owner's engine thread look at an object.
  [[gnu::noinline]] void signal(Subject subject, uint16_t index) const {
    shared().pending_events.raise(subject, index);
    if (!DeferredDoorbell::take(doorbell_)) shm::ring(doorbell_);
  }
  void raise_event(QpContext& qp, ibv_event_type event) const {
    qp.events.fetch_or(1U << event);
    signal(Subject::kQp, qp.qpn.index());
  }

 private:
  Mapping mapping_;
  const Fd& doorbell_;
  PeerId peer_id_;
  bool ours_;
  mem::AddressSpace memory_;
};

// Who is at work: a process and the shard whose lock it holds.
struct Initiator {
  PeerId peer_id;
  Shard shard;
  ReaderEpoch& epoch_at(const Process& process) const {
    return process.shared().epochs[index_of(peer_id)][static_cast<size_t>(shard)];
  }
  uint16_t epoch_index() const {
    return static_cast<uint16_t>(index_of(peer_id) * kShards + static_cast<size_t>(shard));
  }
};

// What an initiator finds valid during a visit stays usable until the visit ends: whoever revokes it waits for that.
class EpochGuard : Immovable {
 public:
  EpochGuard(const Process& process, Initiator initiator)
      : passes_(initiator.epoch_at(process).passes), inside_(passes_.load(std::memory_order_relaxed) + 1) {
    passes_.exchange(inside_);  // A full fence: either we see the revocation, or the revoker sees us.
    admitted_ = !process.shared().paused.load();
  }
  ~EpochGuard() { passes_.store(inside_ + 1, std::memory_order_release); }
  bool admitted() const { return admitted_; }

 private:
  std::atomic<uint32_t>& passes_;
  uint32_t inside_;
  bool admitted_;
};

}  // namespace uroce::engine
