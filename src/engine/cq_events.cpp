#include "engine/cq_events.h"

namespace uroce::engine {

using shm::Arming;

bool raise_cq_event(const Process& process, const CqAddress& address, SharedCq& cq) noexcept {
  const bool raised = change_arming(cq, [](Arming& arming) {
    const bool armed = arming.armed != Arming::kNo;
    arming.armed = Arming::kNo;
    ++arming.raised;
    return armed;
  });
  if (cq.held_back != 0) cq.held_back = 0;
  auto* events = process.shared().at<shm::ChannelEvents>(address.channel_events);
  if (raised && events != nullptr) events->raise(static_cast<uint32_t>(address.id));
  return raised;
}

void signal_cq_event(Process& process, const CqAddress& address, SharedCq& cq) noexcept {
  const bool signalled = process.signal_channel(address.channel);
  // The owner may have stood in for us meanwhile.
  change_arming(cq, [&](Arming& arming) {
    if (unsignalled(arming) <= arming.owed) return false;
    arming.signalled += signalled ? 1 : 0;
    arming.owed += signalled ? 0 : 1;
    return true;
  });
  if (!signalled) process.signal(address.id);
}

[[gnu::noinline]] bool raise_for_completion(const Process& process, const CqAddress& address, SharedCq& cq,
                                            bool solicited) noexcept {
  const uint64_t armed = cq.arming.load().armed;
  if (armed == Arming::kNo) {
    // Our completion depends on another producer's event, and that producer may have been stopped.
    const auto watch = [](Arming& arming) {
      const bool first = arming.is_watched == 0 && unsignalled(arming) != 0;
      arming.is_watched = 1;
      return first;
    };
    if (change_arming(cq, watch)) process.signal(address.id);
    return false;
  }
  if (armed == Arming::kForSolicited && !solicited) return false;
  const uint32_t count = cq.moderation > 1 ? ++cq.held_back : UINT32_MAX;
  if (count >= cq.moderation) return raise_cq_event(process, address, cq);
  if (count == 1) process.signal(address.id);  // It times the moderation period.
  return false;
}

}  // namespace uroce::engine
