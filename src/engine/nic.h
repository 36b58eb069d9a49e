// This process's share of the device: its slot, its segment, its thread and its dealings with peers.
#pragma once

#include <functional>
#include <mutex>

#include "engine/heap.h"
#include "engine/key_table.h"
#include "engine/node.h"
#include "engine/peers.h"
#include "engine/visitors.h"
#include "mem/move/shared_pages.h"
#include "mem/shared_files.h"
#include "progress/progress_thread.h"

namespace uroce::engine {

// Lock order: control, a stripe, a CQ, a receive queue. The data path never takes the control lock.
class Nic : Immovable {
 public:
  struct Handlers {
    std::function<void()> on_peer_change;  // See Peers.
    std::function<void(Slot)> on_death_inside;
  };

  Nic(std::mutex& control, mem::SharedPages::Policy policy, const Handlers& handlers);
  void start(std::function<void()> on_alarm);

  Node& self() { return self_; }
  Segment& segment() const { return self_.segment(); }
  Heap& heap() { return heap_; }
  KeyTable& keys() { return keys_; }
  mem::SharedPages& pages() { return pages_; }
  mem::SharedFiles& files() { return files_; }
  Peers& peers() { return peers_; }
  const Visitors& visitors() const { return visitors_; }
  progress::ProgressThread& progress() { return progress_; }
  Spinlock& lock_of(Stripe stripe) { return stripes_[static_cast<size_t>(stripe)].lock; }

  // Has the progress thread attend to one of our objects by then, or sooner.
  void attend_by(Instant when, Subject subject, uint16_t index) noexcept {
    segment().attention.raise(subject, index);
    progress_.wake_by(when);
  }

  // The rest needs the control lock.

  void attend_to_signals();

  // An entry of the QP, CQ or SRQ table.
  class TableIndex : Immovable {
   public:
    TableIndex(Nic& nic, Subject table);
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
  void reap_dead_peers() { visitors_.see_off_dead(); }
  // Runs `work` while no peer is visiting. False, with nothing run, if one is still inside at the deadline.
  bool with_peers_paused(Instant deadline, const std::function<void()>& work);

  void lock_stripes();
  void unlock_stripes();

 private:
  struct alignas(kCacheLine) StripeLock {
    Spinlock lock;
  };
  struct Bell {
    Fd button;
    Fd chime;
  };

  static Bell make_bell();
  Node::Files own_files() const;
  std::vector<int> files_for_visitors() const;

  std::array<StripeLock, kStripes> stripes_;
  shm::Listener listener_;
  Fd segment_file_;
  Fd memory_file_;
  Bell bell_;
  mem::SharedPages pages_;
  Node self_;
  mem::SharedFiles files_;
  Heap heap_;
  KeyTable keys_;
  std::array<IndexPool, 3> indexes_;
  progress::ProgressThread progress_;
  Peers peers_;
  Visitors visitors_;
};

}  // namespace uroce::engine
