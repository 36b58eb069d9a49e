#include "engine/initiators.h"

#include <thread>

#include "engine/peers.h"

namespace uroce::engine {

bool Initiators::Snapshot::all_left() {
  std::erase_if(inside_, [](const Inside& visit) { return visit.epoch->passes.load() != visit.passes; });
  return inside_.empty();
}

Initiators::Initiators(Process& self, Fd listener, std::vector<int> files, progress::EngineThread& progress,
                       Handlers handlers)
    : self_(self),
      listener_(std::move(listener)),
      files_(std::move(files)),
      progress_(progress),
      handlers_(std::move(handlers)) {
  ever_[index_of(self.peer_id()) / 64] = uint64_t{1} << index_of(self.peer_id()) % 64;
  progress_.watch(listener_, [this] { accept_caller(); });
}

Initiators::Snapshot Initiators::snapshot() const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  Snapshot snapshot;
  for (size_t word = 0; word < ever_.size(); ++word) {
    for (uint64_t bits = ever_[word]; bits != 0; bits &= bits - 1) {
      const size_t peer_id = word * 64 + std::countr_zero(bits);
      for (const ReaderEpoch& epoch : self_.shared().epochs[peer_id]) {
        if (const uint32_t passes = epoch.passes; passes % 2 != 0)
          snapshot.inside_.push_back({static_cast<PeerId>(peer_id), &epoch, passes});
      }
    }
  }
  return snapshot;
}

bool Initiators::synchronize(Instant deadline) {
  constexpr int kYieldsBeforeSleep = 1000;
  Snapshot visits = snapshot();
  for (int round = 0; !visits.all_left(); ++round) {
    // The engine thread cannot clear a dead initiator's gates while we hold the control lock.
    std::erase_if(visits.inside_, [&](const Snapshot::Inside& visit) { return has_died(visit.peer_id); });
    if (Clock::now() > deadline) return false;
    if (round < kYieldsBeforeSleep) {
      sched_yield();
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }
  return true;
}

void Initiators::reap_dead() {
  const Snapshot visits = snapshot();
  for (const Snapshot::Inside& visit : visits.inside_) {
    if (has_died(visit.peer_id)) reap_peer(visit.peer_id);
  }
}

void Initiators::ring(PeerId peer_id) const {
  if (const Caller* caller = callers_[index_of(peer_id)]) shm::ring(caller->socket);
}

void Initiators::accept_caller() {
  Fd socket = shm::accept_own_user(listener_);
  if (!socket) return;
  auto caller = std::make_shared<Caller>(Caller{std::move(socket)});
  progress_.watch(caller->socket, [this, caller] { on_readable(*caller); });
}

void Initiators::on_readable(Caller& caller) {
  if (!(caller.peer_id == PeerId::kNone ? greet(caller) : shm::absorb_rings(caller.socket))) {
    if (callers_[index_of(caller.peer_id)] == &caller) reap_peer(caller.peer_id);
    progress_.forget(caller.socket);
  }
  handlers_.on_ring();
}

bool Initiators::greet(Caller& caller) {
  const auto greeting = shm::receive_greeting(caller.socket);
  if (!greeting || greeting->peer_id == PeerId::kNone || greeting->peer_id == self_.peer_id()) return false;
  if (greeting->build != kBuildId) {
    shm::send_greeting(caller.socket, kBuildId, self_.peer_id(), {});
    return false;
  }
  caller.peer_id = greeting->peer_id;
  const size_t index = index_of(caller.peer_id);
  if (callers_[index] != nullptr)
    reap_peer(caller.peer_id);  // The slot's earlier holder, whose end we have not yet read.
  callers_[index] = &caller;
  ever_[index / 64] |= uint64_t{1} << index % 64;
  return shm::send_greeting(caller.socket, kBuildId, self_.peer_id(), files_);
}

bool Initiators::has_died(PeerId peer_id) const {
  const Caller* caller = callers_[index_of(peer_id)];
  return caller != nullptr && shm::has_hung_up(caller->socket);
}

void Initiators::reap_peer(PeerId peer_id) {
  callers_[index_of(peer_id)] = nullptr;
  bool died_inside = false;
  for (ReaderEpoch& epoch : self_.shared().epochs[index_of(peer_id)]) {
    epoch.errand.state = Errand::State::kIdle;
    if (epoch.passes % 2 == 0) continue;
    ++epoch.passes;
    died_inside = true;
  }
  if (died_inside) handlers_.on_death_inside(peer_id);
}

}  // namespace uroce::engine
