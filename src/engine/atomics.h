// Atomics. No system call does one in another process. On private memory, one is a read and a write under a claim
// that every responder of that process takes; on memory that others can map, it is the CPU's.
#pragma once

#include "engine/initiator.h"
#include "engine/opcodes.h"
#include "engine/peers.h"

namespace uroce::engine {

struct Atomic {
  Operation operation;
  uint64_t operand;  // Compared, added or written.
  uint64_t swap;
};

enum class AtomicOutcome : uint8_t {
  kDone,
  kMemoryGone,
  kBusy,        // Nothing has happened.
  kNeedsOwner,  // It must be the CPU's, and we cannot map the memory.
};

// During an epoch, with the ring settled. `address` is the owner's.
AtomicOutcome run_atomic(Initiator& initiator, KeyView& key, uint64_t address, const Atomic& atomic,
                         uint64_t& found) noexcept;

// False if it cannot be asked now.
bool ask_owner(Initiator& initiator, const KeyUse& use, const Atomic& atomic) noexcept;
// By the owner's engine thread, for a note of that kind. Gives the answer, unless the sender has taken it back.
std::optional<shm::Note> run_proxied_atomic(Process& self, ProcessId sender, const shm::Note& request) noexcept;
// By the initiator's engine thread.
void on_proxied_atomic_done(Process& owner, const shm::Note& answer) noexcept;

// A transport's hold on the atomic that it asked an owner for. Needs the shard's lock.
class PendingAtomic {
 public:
  enum class Outcome : uint8_t { kWaiting, kDone, kRefused, kOwnerGone };

  explicit PendingAtomic(Peers& peers) : peers_(peers) {}
  explicit operator bool() const { return owner_ != ProcessId::kNone; }
  void begin(const Initiator& initiator) {
    owner_ = initiator.process().id();
    shard_ = initiator.shard();
  }
  // Outside any epoch in the owner. Carries it out here if the owner has been stopped.
  Outcome collect(uint64_t& found);
  void abandon();

 private:
  Initiator* find() const;

  Peers& peers_;
  ProcessId owner_ = ProcessId::kNone;
  Shard shard_{};
};

[[gnu::cold, gnu::noinline]] Status proxied_atomic_refusal(uint64_t address, uint32_t rkey);

}  // namespace uroce::engine
