// A process as the data path sees it. This process is a Process too, so a QP reaches its neighbour as it would any
// peer.
#pragma once

#include <functional>
#include <memory>

#include "base/event_counter.h"
#include "base/id_table.h"
#include "base/status.h"
#include "engine/shards.h"
#include "mem/address_space.h"
#include "shm/rendezvous.h"

namespace uroce::engine {

using shm::CqAddress;
using shm::Inbox;
using shm::KeyKind;
using shm::Mkey;
using shm::Offset;
using shm::QpConfig;
using shm::RecvWqe;
using shm::SharedCq;
using shm::SharedQp;

// The kinds of object that can have events pending.
enum class Subject : uint8_t { kQp, kCq, kSrq };

class Initiator;

// A one-sided request, as its target sees it.
struct RemoteAccess {
  QpId qp;
  QueueNumber source;
  uint32_t rkey;
  uint64_t iova;
  uint32_t length;
  uint8_t opcode;
};

// What work in any process needs of the process that does it.
struct OwnSide {
  ProcessId id;
  uint64_t pid_namespace;
  uint64_t canary;
  bool send_completes_first;
  progress::EngineThread& progress;
  Shards& shards;
  std::function<void(const RemoteAccess&)> on_access;  // Any thread may call it, with any lock.
  IdTable<uint32_t, const EventCounter> channels{};    // By index.
  std::atomic<size_t> borrowed_channels = 0;
};

class Process : Immovable {
 public:
  struct Files {
    std::unique_ptr<shm::SharedMemory> shared;
    Fd memory;
    Fd arena;
  };

  // `socket` is null for this process.
  Process(OwnSide& own, const shm::Identity& identity, Files files, std::shared_ptr<const Fd> socket);
  ~Process();

  // Of this process, once its engine thread runs.
  void complete_identity(pid_t thread, bool wants_wire);

  shm::SharedMemory& shared() const { return *shared_; }
  shm::Header& header() const { return header_; }
  mem::AddressSpace& memory() { return memory_; }
  OwnSide& own_side() const { return own_; }
  const shm::Identity& identity() const { return identity_; }
  ProcessId id() const { return identity_.id; }
  PeerId peer_id() const { return peer_id_of(id()); }
  bool is_ours() const { return socket_ == nullptr; }
  bool alive() const { return is_ours() || header_.lifeline.is_held_by(identity_.thread); }
  bool shares_thread_ids() const { return own_.pid_namespace != 0 && identity_.pid_namespace == own_.pid_namespace; }

  // These need the shard's lock.
  Initiator& initiator(Shard shard) {
    Initiator* known = initiators_[index_of(shard)];
    return known != nullptr ? *known : add_initiator(shard);
  }
  Initiator* initiator_if_any(Shard shard) const { return initiators_[index_of(shard)]; }

  // The engine thread leaves it here, since a shard that is making long copies hardly ever lets go of its lock.
  struct alignas(uint64_t) RingGrant {
    uint32_t index;
    Offset ring;
  };
  std::atomic<RingGrant>& ring_grant(Shard shard) { return ring_grants_[index_of(shard)]; }

  // Has the owner's engine thread look at an object.
  void signal(QpId qp) const noexcept { signal(Subject::kQp, static_cast<uint32_t>(qp)); }
  void signal(CqId cq) const noexcept { signal(Subject::kCq, static_cast<uint32_t>(cq)); }
  void signal(SrqId srq) const noexcept { signal(Subject::kSrq, static_cast<uint32_t>(srq)); }
  void mark_pending(Subject subject, uint32_t id) const noexcept;
  void ring_doorbell() const noexcept;
  bool send(const shm::Note& note) const noexcept { return !is_ours() && shm::send_note(*socket_, note); }

  // Makes the descriptor of one of its completion channels readable. False if we do not hold that yet.
  bool signal_channel(ChannelId channel) noexcept;
  void keep_channel(ChannelId channel, Fd descriptor);
  void drop_channel(ChannelId channel);

  // Notes why something in its shared memory makes no sense.
  [[gnu::cold, gnu::noinline]] Status garbled(const char* what) const noexcept;

 private:
  struct InitiatorRoom;

  [[gnu::noinline]] void signal(Subject subject, uint32_t id) const noexcept;
  [[gnu::cold, gnu::noinline]] Initiator& add_initiator(Shard shard) noexcept;

  OwnSide& own_;
  shm::Identity identity_;
  std::unique_ptr<shm::SharedMemory> shared_;
  shm::Header& header_;
  std::shared_ptr<const Fd> socket_;
  std::array<Initiator*, kShards> initiators_{};
  std::unique_ptr<InitiatorRoom> initiator_room_;  // So that making one on the data path cannot fail.
  mem::AddressSpace memory_;
  std::array<std::atomic<RingGrant>, kShards> ring_grants_{};
  Spinlock channels_lock_;
  std::unordered_map<ChannelId, Fd> channels_ UROCE_GUARDED_BY(channels_lock_);
};

}  // namespace uroce::engine
