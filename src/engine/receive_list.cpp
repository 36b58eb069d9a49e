#include "engine/receive_list.h"

namespace uroce::engine {

[[gnu::noinline]] void check_srq_limit(const Process& process, const Inbox& inbox, uint32_t claimed) noexcept {
  SrqContext& srq = process.shared().srqs[inbox.srq];
  uint32_t limit = srq.receives.limit;
  if (srq.receives.posted - claimed >= limit || !srq.receives.limit.compare_exchange_strong(limit, 0)) return;
  srq.limit_reached = true;
  process.signal(Subject::kSrq, inbox.srq);
}

}  // namespace uroce::engine
