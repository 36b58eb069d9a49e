#include "engine/engine.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "diag/explain.h"
#include "engine/errands.h"

namespace uroce::engine {
namespace {

// Moving pages is only an optimisation, so it does not wait long for a peer that is stopped in mid-copy.
constexpr std::chrono::milliseconds kPatienceForMove{100};

// The last index would make the multicast QP number in the last slot.
constexpr uint32_t kLastIndex = kTableSize - 2;

Fd duplicate(int fd) { return fd < 0 ? Fd{} : Fd{checked(fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup")}; }

}  // namespace

Engine::Engine(std::mutex& control, MemoryChoice memory, const Handlers& handlers)
    : listener_(shm::claim_peer_id()),
      shared_file_(make_sparse_file("uroce-queues", kSegmentBytes)),
      memory_file_(open("/proc/self/mem", O_RDWR | O_CLOEXEC)),
      doorbell_(make_doorbell()),
      pages_(
          memory == MemoryChoice::kShare ? mem::SharedPages::Policy::kMove : mem::SharedPages::Policy::kNever,
          [this](const auto& work) { with_peers_paused(Clock::now() + kPatienceForMove, work); },
          [this](uint64_t address) { return self_.memory().is_window(address); }),
      self_(Process::Whose::kOurs, listener_.peer_id, getpid(), shared_file_, own_files(), doorbell_.write_end),
      files_(shared().files, memory != MemoryChoice::kCopy, pages_.arena(),
             [this] {
               self_.memory().files().drop_withdrawn();
               for (const PeerId peer_id : kAllPeerIds) initiators_.ring(peer_id);
             }),
      heap_(shared()),
      keys_(shared()),
      indexes_{IndexPool{1, kLastIndex, random_bits()}, IndexPool{1, kLastIndex, 0},
               IndexPool{1, kLastIndex, random_bits()}},
      progress_(control),
      peers_(self_, progress_, handlers.on_peer_change),
      initiators_(self_, std::move(listener_.socket), files_for_initiators(), progress_,
                  {[this] { handle_pending_events(); }, handlers.on_death_inside}) {
  shared().pid = getpid();
  progress_.watch(doorbell_.read_end, [this] {
    shm::absorb_rings(doorbell_.read_end);
    handle_pending_events();
  });
}

void Engine::start(std::function<void()> on_alarm) {
  progress_.start(
      [this] {
        diag::mark_own_thread();
        shared().lifeline.hold();
      },
      std::move(on_alarm));
}

Engine::Doorbell Engine::make_doorbell() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  return {Fd{ends[0]}, Fd{ends[1]}};
}

Process::Files Engine::own_files() const {
  return {duplicate(pages_.arena() != nullptr ? pages_.arena()->file() : -1), duplicate(memory_file_.get())};
}

// SharedMemory, arena, memory. With no arena no key has spans, so any file holds its place.
std::vector<int> Engine::files_for_initiators() const {
  std::vector files{shared_file_.get(), pages_.arena() != nullptr ? pages_.arena()->file() : shared_file_.get()};
  if (memory_file_) files.push_back(memory_file_.get());
  return files;
}

Engine::TableIndex::TableIndex(Engine& engine, Subject table) : pool_(engine.indexes_.at(static_cast<size_t>(table))) {
  const auto index = pool_.take();
  if (!index)
    refuse(rule::kObjectLimit, "whatever the NIC allows, uroce's own ceiling is {} queues of one kind in a process",
           kLastIndex);
  number_ = {engine.self_.peer_id(), static_cast<uint16_t>(*index)};
}

void Engine::quiesce() {
  initiators_.synchronize(kNever);
  for (ShardLock& shard : shards_) const std::lock_guard pass{shard.lock};
}

bool Engine::with_peers_paused(Instant deadline, const std::function<void()>& work) {
  const auto resume = [](SharedMemory* paused) { paused->paused = false; };
  const std::unique_ptr<SharedMemory, decltype(resume)> pause{&shared(), resume};
  shared().paused = true;
  if (!initiators_.synchronize(deadline)) return false;
  work();
  return true;
}

void Engine::lock_shards() {
  for (ShardLock& shard : shards_) shard.lock.lock();
}

void Engine::unlock_shards() {
  for (ShardLock& shard : shards_) shard.lock.unlock();
}

void Engine::handle_pending_events() {
  shared().pending_events.take_all([this](Subject subject, uint16_t index) {
    EventHandler* handler = nullptr;
    switch (subject) {
      case Subject::kQp: handler = shared().qps[index].handler; break;
      case Subject::kCq: handler = shared().cqs[index].handler; break;
      case Subject::kSrq: handler = shared().srqs[index].handler; break;
      case Subject::kEpoch:
        run_errand(self_, shared().epochs.at(index / kShards)[index % kShards].errand);
        initiators_.ring(static_cast<PeerId>(index / kShards));
        break;
    }
    if (handler != nullptr) handler->handle_events();
  });
}

}  // namespace uroce::engine
