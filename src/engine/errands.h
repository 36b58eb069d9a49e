// Atomics. No system call does one in another process, so on the copied tier its owner's thread is asked to.
#pragma once

#include "base/status.h"
#include "engine/peers.h"

namespace uroce::engine {

// Returns the value found.
inline uint64_t apply_atomic(std::byte* where, Operation operation, uint64_t operand, uint64_t swap) {
  const std::atomic_ref word{*reinterpret_cast<uint64_t*>(where)};
  if (operation == Operation::kFetchAdd) return word.fetch_add(operand);
  if (operation == Operation::kAtomicWrite) return word.exchange(operand);
  word.compare_exchange_strong(operand, swap);
  return operand;
}

[[gnu::cold]] Status errand_refusal(uint64_t address, uint32_t rkey);

// By the owner, with the control lock held.
void run_errand(Process& self, Errand& errand);

// An initiator's hold on an errand that it asked for. Needs the shard lock, and to be looked at whenever a peer leaves.
class PendingErrand {
 public:
  enum class Outcome : uint8_t { kWaiting, kDone, kRefused, kOwnerGone };

  explicit operator bool() const { return owner_ != nullptr; }
  void begin(Process& owner, Initiator initiator) {
    owner_ = &owner;
    errand_ = &initiator.epoch_at(owner).errand;
  }
  Outcome collect(Peers& peers, uint64_t& found);
  void abandon();

 private:
  Process* owner_ = nullptr;
  Errand* errand_ = nullptr;
};

}  // namespace uroce::engine
