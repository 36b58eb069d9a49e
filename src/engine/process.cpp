#include "engine/process.h"

#include <sys/resource.h>

#include "diag/explain.h"
#include "diag/host_limits.h"
#include "engine/initiator.h"

namespace uroce::engine {
namespace {

// The program's own needs come first.
size_t most_borrowed_channels() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / 8;
}

}  // namespace

struct Process::InitiatorRoom {
  alignas(Initiator) std::array<std::byte, kShards * sizeof(Initiator)> bytes;
};

Process::Process(OwnSide& own, const shm::Identity& identity, Files files, std::shared_ptr<const Fd> socket)
    : own_(own),
      identity_(identity),
      shared_(std::move(files.shared)),
      header_(*reinterpret_cast<shm::Header*>(shared_->start())),
      socket_(std::move(socket)),
      initiator_room_(new InitiatorRoom),
      memory_({is_ours(), is_ours() || shares_thread_ids() ? identity.thread : 0, identity.canary,
               std::move(files.memory), std::move(files.arena)}) {}

Process::~Process() {
  for (Initiator* initiator : initiators_) {
    if (initiator != nullptr) std::destroy_at(initiator);
  }
  const ScopedLock lock{channels_lock_};
  own_.borrowed_channels -= channels_.size();
}

void Process::complete_identity(pid_t thread, bool wants_wire) {
  identity_.thread = thread;
  identity_.wants_wire = wants_wire;
  memory_.kernel().set_thread(thread);
  memory_.files().set_owner(thread);
  header_.identity.write(identity_);
}

Initiator& Process::add_initiator(Shard shard) noexcept {
  own_.shards.lock_of(shard).assert_held();
  return *(initiators_[index_of(shard)] =
               new (&initiator_room_->bytes[index_of(shard) * sizeof(Initiator)]) Initiator{*this, shard});
}

void Process::mark_pending(Subject subject, uint32_t id) const noexcept {
  header_.pending_events.raise(static_cast<uint32_t>(subject) << 28 | id);
}

void Process::ring_doorbell() const noexcept {
  // If the socket is full, the owner has notes to read anyway.
  is_ours() ? own_.progress.wake_by(Instant{}) : void(send({shm::Note::Kind::kDoorbell}));
}

void Process::signal(Subject subject, uint32_t id) const noexcept {
  mark_pending(subject, id);
  ring_doorbell();
}

bool Process::signal_channel(ChannelId channel) noexcept {
  if (is_ours()) {
    if (const EventCounter* counter = own_.channels.find(index_of(channel))) counter->add();
    return true;
  }
  if (!channels_lock_.try_lock()) return false;
  const auto found = channels_.find(channel);
  const bool held = found != channels_.end();
  if (held) EventCounter::add_to(found->second);
  channels_lock_.unlock();
  if (!held && own_.borrowed_channels < most_borrowed_channels())
    send({shm::Note::Kind::kWantChannel, static_cast<uint32_t>(channel)});
  return held;
}

void Process::keep_channel(ChannelId channel, Fd descriptor) {
  const ScopedLock lock{channels_lock_};
  if (channels_.try_emplace(channel, std::move(descriptor)).second) ++own_.borrowed_channels;
}

void Process::drop_channel(ChannelId channel) {
  const ScopedLock lock{channels_lock_};
  own_.borrowed_channels -= channels_.erase(channel);
}

Status Process::garbled(const char* what) const noexcept {
  if (const int error = shared_->mapping_error(); error != 0)
    return reject_for_host(error, "mmap of a peer's queues failed");
  return reject(rule::kSharedMemoryGarbled, "{} in the shared memory of process {} has been overwritten", what,
                identity_.pid);
}

}  // namespace uroce::engine
