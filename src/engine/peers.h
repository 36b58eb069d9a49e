// The other processes that this one has met, whichever of them called: greeting them, their notes, and their end.
#pragma once

#include <deque>
#include <functional>
#include <list>

#include "engine/process.h"

namespace uroce::engine {

struct Contact {
  Process* process;  // Usable while the caller holds a shard lock or the control lock.
  bool pending;      // With no process: one exists, and may yet answer.
  int error = 0;     // With neither: the errno of what we have run out of, if anything.
};

class Peers : Immovable {
 public:
  struct Delivery {
    ProcessId sender;
    Process* process;  // Null if its files have not reached us.
    shm::Note note;
    Fd file;
    std::function<void(const shm::Note&)> answer;  // Sent again until the socket takes it.
    const Fd& socket;
  };
  // These run on the engine thread, without the control lock.
  struct Handlers {
    std::function<void(Delivery&)> on_note;
    std::function<void(ProcessId)> on_departure;
    std::function<void()> on_change;  // Work that was waiting for a peer may be able to go on.
  };

  // Each peer is given `files`: the shared memory, the arena if there is one, and our memory file if there is one.
  Peers(Process& self, std::vector<int> files, Handlers handlers);

  // Answers to this peer id too.
  void listen(PeerId peer_id, Fd listener);
  bool is_ours(PeerId peer_id) const { return processes_[index_of(peer_id)].load(std::memory_order_acquire) == &self_; }

  // Never blocks.
  Contact reach(PeerId peer_id) noexcept {
    Process* process = processes_[index_of(peer_id)].load(std::memory_order_acquire);
    if (process != nullptr && process->alive()) [[likely]]
      return {process, false};
    return dial(peer_id);
  }
  // Null unless we have met it, and it has not left.
  Process* find(ProcessId id) const noexcept {
    Process* process = processes_[index_of(peer_id_of(id))].load(std::memory_order_acquire);
    return process != nullptr && process->id() == id ? process : nullptr;
  }
  // True only once none of its threads can be running, and from then on.
  bool has_died(ProcessId id) noexcept;

  void tell_all(const shm::Note& note);

  // These are for the engine thread. The second needs the control lock.
  void on_alarm();
  void free_departed();

 private:
  struct Link {
    std::shared_ptr<const Fd> socket;
    PeerId dialled = PeerId::kNone;  // If we called.
    Instant asked_at{};
    ProcessId id = ProcessId::kNone;
    bool greeted = false;
    bool looked_in_proc = false;
    int error = 0;
    std::deque<shm::Note> unsent{};
  };

  Contact dial(PeerId peer_id) noexcept;
  Contact dial_locked(PeerId peer_id) UROCE_REQUIRES(lock_);
  Link& add_link(Link link) UROCE_REQUIRES(lock_);
  void accept_caller(const Fd& listener);
  void on_readable(Link& link);
  bool take_greeting(Link& link);
  bool take_notes(Link& link);
  void adopt(Link& link, std::vector<Fd> files, bool files_lost);
  void install(Link& link, const shm::Identity& identity, Process::Files files);
  void look_in_proc(Link& link);
  void send_unsent(Link& link);
  void drop(Link& link);
  std::vector<std::shared_ptr<Link>> all_links();

  Process& self_;
  std::vector<int> files_;
  Handlers handlers_;
  std::list<Fd> listeners_;
  std::array<std::atomic<Process*>, kPeerIdCount> processes_{};
  Spinlock lock_;
  std::vector<std::shared_ptr<Link>> links_ UROCE_GUARDED_BY(lock_);
  std::array<Link*, kPeerIdCount> dialled_ UROCE_GUARDED_BY(lock_){};
  std::array<Instant, kPeerIdCount> shunned_until_ UROCE_GUARDED_BY(lock_){};
  std::array<ProcessId, kPeerIdCount> last_departed_ UROCE_GUARDED_BY(lock_){};

  // The engine thread's.
  std::unordered_map<ProcessId, std::unique_ptr<Process>> met_;
  std::vector<std::unique_ptr<Process>> departed_;
};

}  // namespace uroce::engine
