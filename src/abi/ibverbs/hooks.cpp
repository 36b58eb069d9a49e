#include "abi/ibverbs/hooks.h"

#include "abi/ibverbs/boundary.h"
#include "abi/ibverbs/watched.h"
#include "mem/fault_guard.h"

using namespace uroce;
using abi::running_audit;

UROCE_EXPORT bool uroce_find_path(const char* path, bool follow, verbs::SysfsEntry* entry) noexcept {
  if (verbs::control_mutex().is_mine()) return false;
  return abi::zero_or_errno(path, [&] { *entry = verbs::find_in_sysfs(path, follow); }) == 0;
}

UROCE_EXPORT void uroce_note_private_library(const char* reason) noexcept {
  static constinit std::atomic_flag said;
  if (said.test_and_set()) return;
  const int error = errno;
  abi::zero_or_errno("socket", [&] {
    diag::note(reject(rule::kPrivateLibrary, "{}\n  fix: {}", std::string_view{reason}, rule::kPrivateLibrary.fix),
               "a part of this program goes past uroce, and does not see its devices");
  });
  errno = error;
}

UROCE_EXPORT void uroce_before_discard(void* address, size_t size) noexcept {
  const verbs::RuntimeUse use;
  verbs::Runtime* runtime = verbs::current_runtime();
  const mem::Arena* arena = runtime == nullptr ? nullptr : runtime->engine().pages().arena();
  const uint64_t begin = address_of(address);
  if (arena != nullptr && begin % page_size() == 0) arena->detach({begin, begin + round_up(size, page_size())});
}

UROCE_EXPORT bool uroce_watches_memory(const void* called_from) noexcept {
  return verbs::current_runtime() != nullptr && !diag::is_own_code(address_of(called_from));
}

UROCE_EXPORT uint64_t uroce_before_loss(const inspect::MemoryLoss* loss) noexcept {
  const verbs::RuntimeUse use;
  inspect::Audit* audit = running_audit();
  return audit != nullptr ? audit->registrations().before_loss(*loss) : 0;
}

UROCE_EXPORT void uroce_after_loss(uint64_t serial, mem::Range expected, const inspect::MemoryLoss* loss) noexcept {
  const verbs::RuntimeUse use;
  if (inspect::Audit* audit = running_audit()) audit->registrations().after_loss(serial, expected, *loss);
}

UROCE_EXPORT void uroce_before_exit() noexcept { verbs::before_abrupt_exit(); }

UROCE_EXPORT bool uroce_exchange_fault_action(int signal, const struct sigaction* action,
                                              struct sigaction* old) noexcept {
  return mem::exchange_fault_action(signal, action, old);
}

UROCE_EXPORT void uroce_before_signal_mask_use() noexcept { mem::restore_signal_mask(); }

UROCE_EXPORT int uroce_first_own_descriptor(unsigned first, unsigned last) noexcept {
  while (const auto fd = OwnDescriptors::first_within(first, last)) {
    if (OwnDescriptors::is_still_ours(static_cast<int>(*fd))) return static_cast<int>(*fd);
    first = *fd + 1;
  }
  return -1;
}
