// This process's share of the device: its slot, its segment, its thread and its dealings with peers.
#pragma once

#include <functional>
#include <mutex>

#include "engine/heap.h"
#include "engine/initiators.h"
#include "engine/key_table.h"
#include "engine/peers.h"
#include "engine/process.h"
#include "mem/move/shared_pages.h"
#include "mem/shared_files.h"
#include "profile/settings.h"
#include "progress/engine_thread.h"

namespace uroce::engine {

// Lock order: control, a shard, a CQ, a receive queue. The data path never takes the control lock.
class Engine : Immovable {
 public:
  struct Handlers {
    std::function<void()> on_peer_change;  // See Peers.
    std::function<void(PeerId)> on_death_inside;
  };

  Engine(std::mutex& control, MemoryChoice memory, const Handlers& handlers);
  void start(std::function<void()> on_alarm);

  Process& self() { return self_; }
  SharedMemory& shared() const { return self_.shared(); }
  Heap& heap() { return heap_; }
  KeyTable& keys() { return keys_; }
  mem::SharedPages& pages() { return pages_; }
  mem::SharedFiles& files() { return files_; }
  Peers& peers() { return peers_; }
  const Initiators& initiators() const { return initiators_; }
  progress::EngineThread& progress() { return progress_; }
  Spinlock& lock_of(Shard shard) { return shards_[static_cast<size_t>(shard)].lock; }

  // Has the engine thread attend to one of our objects by then, or sooner.
  void handle_events_by(Instant when, Subject subject, uint16_t index) noexcept {
    shared().pending_events.raise(subject, index);
    progress_.wake_by(when);
  }

  // The rest needs the control lock.

  void handle_pending_events();

  // An entry of the QP, CQ or SRQ table.
  class TableIndex : Immovable {
   public:
    TableIndex(Engine& engine, Subject table);
    ~TableIndex() { pool_.give_back(number_.index()); }
    uint16_t get() const { return number_.index(); }
    QueueNumber number() const { return number_; }

   private:
    IndexPool& pool_;
    QueueNumber number_{0};
  };

  // When this returns, no thread of any process is using what was revoked before the call.
  void quiesce();
  // Takes back the receives that dead peers had claimed. Call with no queue locked: it attends to all of them.
  void reap_dead_peers() { initiators_.reap_dead(); }
  // Runs `work` while no peer is visiting. False, with nothing run, if one is still inside at the deadline.
  bool with_peers_paused(Instant deadline, const std::function<void()>& work);

  void lock_shards();
  void unlock_shards();

 private:
  struct alignas(kCacheLine) ShardLock {
    Spinlock lock;
  };
  struct Doorbell {
    Fd write_end;
    Fd read_end;
  };

  static Doorbell make_doorbell();
  Process::Files own_files() const;
  std::vector<int> files_for_initiators() const;

  std::array<ShardLock, kShards> shards_;
  shm::Listener listener_;
  Fd shared_file_;
  Fd memory_file_;
  Doorbell doorbell_;
  mem::SharedPages pages_;
  Process self_;
  mem::SharedFiles files_;
  Heap heap_;
  KeyTable keys_;
  std::array<IndexPool, 3> indexes_;
  progress::EngineThread progress_;
  Peers peers_;
  Initiators initiators_;
};

}  // namespace uroce::engine
