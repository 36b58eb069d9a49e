#include "engine/engine.h"

#include <fcntl.h>

#include <thread>

#include "base/linux_abi.h"
#include "diag/explain.h"
#include "engine/atomics.h"

namespace uroce::engine {
namespace {

using namespace std::chrono_literals;

shm::Listener first_listener() {
  shm::adopt_user();
  return shm::claim_peer_id();
}

// A process that is not dumpable may not open it, and does without.
Fd open_memory_file() {
  Fd file = open_uncancelled("/proc/thread-self/mem", O_RDWR);
  if (!file && (errno == EMFILE || errno == ENFILE)) checked(-1, "/proc/self/mem");
  return file;
}

Fd duplicate(int fd) { return fd < 0 ? Fd{} : Fd{checked(fcntl(fd, F_DUPFD_CLOEXEC, 0), "dup")}; }

}  // namespace

Engine::Engine(ControlMutex& control, const Options& options, Handlers handlers)
    : control_(control),
      options_(options),
      handlers_(std::move(handlers)),
      listener_(first_listener()),
      memory_file_(open_memory_file()),
      canary_(mem::make_canary()),
      pages_(
          options.memory == MemoryChoice::kShare ? mem::SharedPages::Policy::kMove : mem::SharedPages::Policy::kNever,
          [this](const auto& work) { with_peers_paused(work); },
          [this](uint64_t address) { return self_.memory().is_arena_view(address); }),
      progress_(control, 0),
      shards_(progress_),
      own_{make_process_id(listener_.peer_id, random_bits()),
           pid_namespace(),
           address_of(canary_.data()),
           options.send_completes_first,
           progress_,
           shards_,
           handlers_.on_access},
      self_(own_, own_identity(), own_files(), nullptr),
      heap_(self_.shared(), sizeof(shm::Header)),
      files_([this](uint32_t serial) {
        self_.memory().files().drop(serial);
        peers_.tell_all({shm::Note::Kind::kFileWithdrawn, serial});
      }),
      keys_(header(), heap_, options.is_efa),
      shared_qps_(header().qps, heap_),
      failures_(header().failures, heap_),
      xrc_srqs_(header().xrc_srqs, heap_),
      multicast_(header().multicast, heap_),
      qp_numbers_(listener_.peer_id, options.is_efa, [this] { return take_peer_id(); }),
      xrc_indexes_(1, kLastQueueIndex, random_bits()),
      rings_(self_, heap_, qps_),
      peers_(self_, files_for_peers(),
             {[this](Peers::Delivery& delivery) { on_note(delivery); },
              [this](ProcessId departed) {
                rings_.close_those_of(departed);
                peer_has_left_ = true;
                progress_.want_control();
              },
              [this] { on_peer_change(); }}) {
  peers_.listen(listener_.peer_id, std::move(listener_.socket));
  host_names_.emplace(listener_.peer_id, std::move(listener_.host_name));
  mem::set_own_memory_file(memory_file_.get());
}

Engine::~Engine() {
  progress_.stop();
  heap_.keep_contents();
  mem::set_own_memory_file(-1);
}

void Engine::start(bool wants_wire) {
  progress_.start({[this, wants_wire] {
                     diag::mark_own_thread();
                     header().lifeline.hold(lifeline_);
                     self_.complete_identity(kernel_thread_id(), wants_wire);
                   },
                   [this] {
                     peers_.on_alarm();
                     handlers_.on_alarm();
                     shards_.retry_all();
                   },
                   [this] { on_control_alarm(); }, [this] { return rings_.spin(progress_.is_crowded()); }});
}

shm::Identity Engine::own_identity() const {
  return {shm::kLayoutVersion, own_.id,    getpid(), getpid(), pages_.arena() != nullptr ? pages_.arena()->file() : -1,
          own_.pid_namespace,  own_.canary};
}

Process::Files Engine::own_files() const {
  return {std::make_unique<shm::SharedMemory>(shm::SharedMemory::create_file()), duplicate(memory_file_.get()),
          duplicate(pages_.arena() != nullptr ? pages_.arena()->file() : -1)};
}

std::vector<int> Engine::files_for_peers() const {
  std::vector files{self_.shared().file().get()};
  if (pages_.arena() != nullptr) files.push_back(pages_.arena()->file());
  if (memory_file_) files.push_back(memory_file_.get());
  return files;
}

PeerId Engine::take_peer_id() {
  shm::Listener listener = shm::claim_peer_id();
  const PeerId peer_id = listener.peer_id;
  host_names_.emplace(peer_id, std::move(listener.host_name));
  handlers_.on_new_peer_id(peer_id);
  peers_.listen(peer_id, std::move(listener.socket));
  return peer_id;
}

void Engine::synchronize(Scope scope, std::string_view what_waits) {
  control_.assert_held();
  Grace grace = begin_grace(scope);
  for (Backoff backoff; !grace.has_ended(what_waits);) {
    std::optional<ControlReleased> others_may_call_verbs;
    if (backoff.has_spun()) others_may_call_verbs.emplace(control_);
    backoff.pause();
  }
  shards_.pass_all();  // Our own threads use their lkeys outside any epoch.
}

void Engine::await_contact(PeerId peer_id) {
  for (Contact contact = peers_.reach(peer_id); contact.process == nullptr; contact = peers_.reach(peer_id)) {
    if (contact.error != 0)
      throw std::system_error(contact.error, std::generic_category(), "reaching the peer's process");
    if (!contact.pending) return;
    const ControlReleased others_may_call_verbs{control_};
    std::this_thread::sleep_for(50us);
  }
}

// Of two that begin at once, at least one sees the other's name.
void Engine::take_part_in_multicast() {
  if (multicast_name_) return;
  const auto add = [](const Process& process, PeerId peer_id) {
    process.header().multicast_peers[index_of(peer_id) / 64] |= uint64_t{1} << index_of(peer_id) % 64;
  };
  multicast_name_ = shm::listen_for_multicast(self_.peer_id());
  try {
    for (const PeerId peer_id : kAllPeerIds) {
      if (!shm::takes_part_in_multicast(peer_id)) continue;
      add(self_, peer_id);
      await_contact(peer_id);
      if (const Process* process = peers_.reach(peer_id).process) add(*process, self_.peer_id());
    }
  } catch (...) {
    multicast_name_ = {};
    throw;
  }
}

void Engine::reap_dead_peers() {
  bool died_inside = header().initiator_died_inside != 0 && header().initiator_died_inside.exchange(0) != 0;
  for_each_reader(self_, [&](shm::ReaderEpoch& epoch, uint64_t word) {
    if (peers_.has_died(process_of(word)) && epoch.word.compare_exchange_strong(word, 0)) died_inside = true;
  });
  if (died_inside) handlers_.on_death_inside();
}

// Moving pages is only an optimisation, so it does not wait long for a peer that is stopped in mid-copy.
void Engine::with_peers_paused(const std::function<void()>& work) {
  const auto resume = [](shm::Header* paused) { paused->paused = 0; };
  const std::unique_ptr<shm::Header, decltype(resume)> pause{&header(), resume};
  header().paused = shm::Header::kPaused;
  Grace grace = begin_grace(Scope::of_everything());
  const Instant deadline = Clock::now() + 100ms;
  for (Backoff backoff; !grace.has_ended("a move of pages"); backoff.pause()) {
    if (Clock::now() > deadline) return;
  }
  const progress::AllAsleep asleep;
  work();
}

}  // namespace uroce::engine
