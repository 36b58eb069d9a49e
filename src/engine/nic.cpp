#include "engine/nic.h"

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

Nic::Nic(std::mutex& control, mem::SharedPages::Policy policy, const Handlers& handlers)
    : listener_(shm::claim_slot()),
      segment_file_(make_sparse_file("uroce-queues", kSegmentBytes)),
      memory_file_(open("/proc/self/mem", O_RDWR | O_CLOEXEC)),
      bell_(make_bell()),
      pages_(
          policy, [this](const auto& work) { with_peers_paused(Clock::now() + kPatienceForMove, work); },
          [this](uint64_t address) { return self_.memory().is_window(address); }),
      self_(Node::Whose::kOurs, listener_.slot, getpid(), segment_file_, own_files(), bell_.button),
      files_(segment().files, pages_.arena(),
             [this] {
               self_.memory().files().drop_withdrawn();
               for (const Slot slot : kAllSlots) visitors_.ring(slot);
             }),
      heap_(segment()),
      keys_(segment()),
      indexes_{IndexPool{1, kLastIndex, random_bits()}, IndexPool{1, kLastIndex, 0},
               IndexPool{1, kLastIndex, random_bits()}},
      progress_(control),
      peers_(self_, progress_, handlers.on_peer_change),
      visitors_(self_, std::move(listener_.socket), files_for_visitors(), progress_,
                {[this] { attend_to_signals(); }, handlers.on_death_inside}) {
  segment().pid = getpid();
  progress_.watch(bell_.chime, [this] {
    shm::absorb_rings(bell_.chime);
    attend_to_signals();
  });
}

void Nic::start(std::function<void()> on_alarm) {
  progress_.start(
      [this] {
        diag::mark_own_thread();
        segment().lifeline.hold();
      },
      std::move(on_alarm));
}

Nic::Bell Nic::make_bell() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  return {Fd{ends[0]}, Fd{ends[1]}};
}

Node::Files Nic::own_files() const {
  return {duplicate(pages_.arena() != nullptr ? pages_.arena()->file() : -1), duplicate(memory_file_.get())};
}

// Segment, arena, memory. With no arena no key has spans, so any file holds its place.
std::vector<int> Nic::files_for_visitors() const {
  std::vector files{segment_file_.get(), pages_.arena() != nullptr ? pages_.arena()->file() : segment_file_.get()};
  if (memory_file_) files.push_back(memory_file_.get());
  return files;
}

Nic::TableIndex::TableIndex(Nic& nic, Subject table) : pool_(nic.indexes_.at(static_cast<size_t>(table))) {
  const auto index = pool_.take();
  if (!index)
    refuse(rule::kObjectLimit, "whatever the NIC allows, uroce's own ceiling is {} queues of one kind in a process",
           kLastIndex);
  number_ = {nic.self_.slot(), static_cast<uint16_t>(*index)};
}

void Nic::quiesce() {
  visitors_.wait_out(kNever);
  for (StripeLock& stripe : stripes_) const std::lock_guard pass{stripe.lock};
}

bool Nic::with_peers_paused(Instant deadline, const std::function<void()>& work) {
  const auto resume = [](Segment* paused) { paused->paused = false; };
  const std::unique_ptr<Segment, decltype(resume)> pause{&segment(), resume};
  segment().paused = true;
  if (!visitors_.wait_out(deadline)) return false;
  work();
  return true;
}

void Nic::lock_stripes() {
  for (StripeLock& stripe : stripes_) stripe.lock.lock();
}

void Nic::unlock_stripes() {
  for (StripeLock& stripe : stripes_) stripe.lock.unlock();
}

void Nic::attend_to_signals() {
  segment().attention.take_all([this](Subject subject, uint16_t index) {
    Attendee* attendee = nullptr;
    switch (subject) {
      case Subject::kQp: attendee = segment().qps[index].attendee; break;
      case Subject::kCq: attendee = segment().cqs[index].attendee; break;
      case Subject::kSrq: attendee = segment().srqs[index].attendee; break;
      case Subject::kGate:
        run_errand(self_, segment().gates.at(index / kStripes)[index % kStripes].errand);
        visitors_.ring(static_cast<Slot>(index / kStripes));
        break;
    }
    if (attendee != nullptr) attendee->attend();
  });
}

}  // namespace uroce::engine
