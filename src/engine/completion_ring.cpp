#include "engine/completion_ring.h"

#include <chrono>

namespace uroce::engine {
namespace {

void signal_owner(const Process& process, const CqContext& cq) {
  process.signal(Subject::kCq, static_cast<uint16_t>(&cq - process.shared().cqs.data()));
}

}  // namespace

[[gnu::noinline]] uint64_t device_time() {
  return std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
}

void report_overflow(const Process& process, CqContext& cq) noexcept {
  cq.overflowed = true;
  signal_owner(process, cq);
}

void notify(const Process& process, CqContext& cq) noexcept {
  cq.held_back = 0;
  if (cq.armed.exchange(CqContext::Armed::kNo) == CqContext::Armed::kNo) return;
  ++cq.events;
  process.is_ours() ? cq.listener->raise_events() : signal_owner(process, cq);
}

[[gnu::noinline]] void notify_if_armed(const Process& process, CqContext& cq, bool solicited) noexcept {
  if (cq.armed == CqContext::Armed::kForSolicited && !solicited) return;
  const uint32_t count = ++cq.held_back;
  if (count >= cq.moderation) return notify(process, cq);
  if (count == 1) signal_owner(process, cq);  // It times the moderation period.
}

}  // namespace uroce::engine
