#include "engine/visitors.h"

#include <thread>

#include "engine/peers.h"

namespace uroce::engine {

bool Visitors::Snapshot::all_left() {
  std::erase_if(inside_, [](const Inside& visit) { return visit.gate->passes.load() != visit.passes; });
  return inside_.empty();
}

Visitors::Visitors(Node& self, Fd listener, std::vector<int> files, progress::ProgressThread& progress,
                   Handlers handlers)
    : self_(self),
      listener_(std::move(listener)),
      files_(std::move(files)),
      progress_(progress),
      handlers_(std::move(handlers)) {
  ever_[index_of(self.slot()) / 64] = uint64_t{1} << index_of(self.slot()) % 64;
  progress_.watch(listener_, [this] { accept_guest(); });
}

Visitors::Snapshot Visitors::snapshot() const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  Snapshot snapshot;
  for (size_t word = 0; word < ever_.size(); ++word) {
    for (uint64_t bits = ever_[word]; bits != 0; bits &= bits - 1) {
      const size_t slot = word * 64 + std::countr_zero(bits);
      for (const Gate& gate : self_.segment().gates[slot]) {
        if (const uint32_t passes = gate.passes; passes % 2 != 0)
          snapshot.inside_.push_back({static_cast<Slot>(slot), &gate, passes});
      }
    }
  }
  return snapshot;
}

bool Visitors::wait_out(Instant deadline) {
  constexpr int kYieldsBeforeSleep = 1000;
  Snapshot visits = snapshot();
  for (int round = 0; !visits.all_left(); ++round) {
    // The progress thread cannot clear a dead visitor's gates while we hold the control lock.
    std::erase_if(visits.inside_, [&](const Snapshot::Inside& visit) { return has_died(visit.slot); });
    if (Clock::now() > deadline) return false;
    if (round < kYieldsBeforeSleep) {
      sched_yield();
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }
  return true;
}

void Visitors::see_off_dead() {
  const Snapshot visits = snapshot();
  for (const Snapshot::Inside& visit : visits.inside_) {
    if (has_died(visit.slot)) see_off(visit.slot);
  }
}

void Visitors::ring(Slot slot) const {
  if (const Guest* guest = guests_[index_of(slot)]) shm::ring(guest->socket);
}

void Visitors::accept_guest() {
  Fd socket = shm::accept_own_user(listener_);
  if (!socket) return;
  auto guest = std::make_shared<Guest>(Guest{std::move(socket)});
  progress_.watch(guest->socket, [this, guest] { on_readable(*guest); });
}

void Visitors::on_readable(Guest& guest) {
  if (!(guest.slot == Slot::kNone ? greet(guest) : shm::absorb_rings(guest.socket))) {
    if (guests_[index_of(guest.slot)] == &guest) see_off(guest.slot);
    progress_.forget(guest.socket);
  }
  handlers_.on_ring();
}

bool Visitors::greet(Guest& guest) {
  const auto greeting = shm::receive_greeting(guest.socket);
  if (!greeting || greeting->slot == Slot::kNone || greeting->slot == self_.slot()) return false;
  if (greeting->build != kBuildId) {
    shm::send_greeting(guest.socket, kBuildId, self_.slot(), {});
    return false;
  }
  guest.slot = greeting->slot;
  const size_t index = index_of(guest.slot);
  if (guests_[index] != nullptr) see_off(guest.slot);  // The slot's earlier holder, whose end we have not yet read.
  guests_[index] = &guest;
  ever_[index / 64] |= uint64_t{1} << index % 64;
  return shm::send_greeting(guest.socket, kBuildId, self_.slot(), files_);
}

bool Visitors::has_died(Slot slot) const {
  const Guest* guest = guests_[index_of(slot)];
  return guest != nullptr && shm::has_hung_up(guest->socket);
}

void Visitors::see_off(Slot slot) {
  guests_[index_of(slot)] = nullptr;
  bool died_inside = false;
  for (Gate& gate : self_.segment().gates[index_of(slot)]) {
    gate.errand.state = Errand::State::kIdle;
    if (gate.passes % 2 == 0) continue;
    ++gate.passes;
    died_inside = true;
  }
  if (died_inside) handlers_.on_death_inside(slot);
}

}  // namespace uroce::engine
