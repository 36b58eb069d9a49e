// Atomics. No system call does one in another process, so on the copied tier its owner's thread is asked to.
#pragma once

#include "nic/node.h"

namespace uroce::nic {

// Returns the value found.
inline uint64_t apply_atomic(std::byte* where, Operation operation, uint64_t operand, uint64_t swap) {
  const std::atomic_ref word{*reinterpret_cast<uint64_t*>(where)};
  if (operation == Operation::kFetchAdd) return word.fetch_add(operand);
  if (operation == Operation::kAtomicWrite) return word.exchange(operand);
  word.compare_exchange_strong(operand, swap);
  return operand;
}

// By the owner, with the control lock held.
void run_errand(Node& self, Errand& errand);

// By a requester that no longer wants the result.
void abandon(Errand& errand);

}  // namespace uroce::nic
