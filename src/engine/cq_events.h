// The producer's side of completion events. Raising one spends the CQ's arming; signalling it makes the channel's
// descriptor readable. A producer does both itself, so a sleeper is woken once. If it stops or dies between the two,
// the owner signals in its place.
#pragma once

#include "engine/process.h"

namespace uroce::engine {

// `change` edits a copy, and returns false to leave the word alone.
template <class Change>
bool change_arming(SharedCq& cq, Change change) noexcept {
  for (shm::Arming seen = cq.arming;;) {
    shm::Arming wanted = seen;
    if (!change(wanted)) return false;
    if (cq.arming.compare_exchange_weak(seen, wanted)) return true;
  }
}

constexpr uint32_t unsignalled(shm::Arming arming) {
  return (arming.raised - arming.signalled) & shm::Arming::kCountMask;
}

// False if the CQ is not armed. Else signal_cq_event must follow.
bool raise_cq_event(const Process& process, const CqAddress& address, SharedCq& cq) noexcept;
[[gnu::noinline]] void signal_cq_event(Process& process, const CqAddress& address, SharedCq& cq) noexcept;

bool raise_for_completion(const Process& process, const CqAddress& address, SharedCq& cq, bool solicited) noexcept;

// After a completion has been published, and a full fence. An error counts as solicited. True as raise_cq_event is.
inline bool raise_if_armed(const Process& process, const CqAddress& address, SharedCq& cq, bool solicited) noexcept {
  if (address.channel == ChannelId::kNone) return false;
  const shm::Arming arming = cq.arming;
  return (arming.armed != shm::Arming::kNo || unsignalled(arming) != 0) &&
         raise_for_completion(process, address, cq, solicited);
}

}  // namespace uroce::engine
