#include "engine/completion_ring.h"

#include <chrono>

namespace uroce::engine {
namespace {

void signal_owner(const Node& node, const CqContext& cq) {
  node.signal(Subject::kCq, static_cast<uint16_t>(&cq - node.segment().cqs.data()));
}

}  // namespace

[[gnu::noinline]] uint64_t device_time() {
  return std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
}

void report_overflow(const Node& node, CqContext& cq) noexcept {
  cq.overflowed = true;
  signal_owner(node, cq);
}

void notify(const Node& node, CqContext& cq) noexcept {
  cq.held_back = 0;
  if (cq.armed.exchange(CqContext::Armed::kNo) == CqContext::Armed::kNo) return;
  ++cq.events;
  node.is_ours() ? cq.listener->raise_events() : signal_owner(node, cq);
}

[[gnu::noinline]] void notify_if_armed(const Node& node, CqContext& cq, bool solicited) noexcept {
  if (cq.armed == CqContext::Armed::kForSolicited && !solicited) return;
  const uint32_t count = ++cq.held_back;
  if (count >= cq.moderation) return notify(node, cq);
  if (count == 1) signal_owner(node, cq);  // It times the moderation period.
}

}  // namespace uroce::engine
