#include "engine/receive_list.h"

#include "engine/cq_events.h"

namespace uroce::engine {

[[gnu::noinline]] void check_srq_limit(const Process& process, const InboxView& inbox, uint32_t claimed) noexcept {
  shm::ReceiveList& list = *inbox.receives;
  uint32_t limit = list.limit;
  if (list.posted - claimed >= limit || !list.limit.compare_exchange_strong(limit, 0)) return;
  list.limit_reached = 1;
  process.signal(inbox.srq);
}

void flush_receive(Process& process, const InboxView& inbox, const ClaimedReceive& receive, QpId qp,
                   uint8_t status) noexcept {
  const shm::ReceiveCqe cqe{.qp = qp, .xrc_srq = inbox.xrc_srq, .status = status, .opcode = IBV_WC_RECV};
  if (publish_receive(process, inbox.cq, *inbox.shared_cq, *receive.wqe, receive.offset, cqe) &&
      raise_if_armed(process, inbox.cq, *inbox.shared_cq, true))
    signal_cq_event(process, inbox.cq, *inbox.shared_cq);
}

}  // namespace uroce::engine
