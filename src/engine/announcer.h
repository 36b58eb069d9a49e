// An initiator makes one-sided accesses behind its target's back. A target under --strict or a memory checker has to
// look at each first, so the initiator announces it and holds the request until it has been heard.
#pragma once

#include "engine/initiator.h"

namespace uroce::engine {

// Its bytes have been cleared, so it need not be announced.
bool is_cleared(const Process& target, const RemoteAccess& access) noexcept;
shm::Sealed<shm::Clearance>& clearance_of(const Process& process, uint32_t key) noexcept;
// For an access that this process is itself about to make.
[[gnu::cold, gnu::noinline]] void hear_of(const Process& self, const RemoteAccess& access) noexcept;
// On the target's engine thread. Gives the answer.
shm::Note hear_of(const Process& self, ProcessId sender, const shm::Note& note) noexcept;

// For one connection. Needs its shard's lock.
class Announcer {
 public:
  // False while the request with that PSN is to wait.
  bool is_heard(Initiator& at_target, const RemoteAccess& access, Psn psn) noexcept;

 private:
  std::optional<Psn> announced_;
  uint32_t ticket_ = 0;
  Instant give_up_at_{};
};

}  // namespace uroce::engine
