// The two verbs that block. A thread may be cancelled in them, and the system's unwinder cannot run our
// destructors or handlers, so there are none in these frames.
#include "abi/ibverbs/boundary.h"
#include "diag/trace.h"
#include "verbs/cq.h"

using namespace uroce;

namespace {

auto pop(verbs::CompChannel& channel, uint64_t record) { return channel.pop(record); }
auto pop(verbs::EventQueue<ibv_async_event>& events, uint64_t /*record*/) { return events.pop(); }

template <class Queue, class Event>
int next_event(const char* call, Queue& queue, Event& event) {
  if (fault::hooks_enabled() && abi::injected_error(call) != 0) return -1;
  while (const uint64_t record = abi::await_event(call, queue.descriptor())) {
    if (const auto next = pop(queue, record)) {
      event = *next;
      return 0;
    }
  }
  return -1;
}

void acknowledge(uint32_t& completed, unsigned count) { std::atomic_ref{completed} += count; }

}  // namespace

uint64_t abi::await_event(const char* call, int descriptor) {
  const bool traced = fault::hooks_enabled() && diag::is_tracing() && (fcntl(descriptor, F_GETFL) & O_NONBLOCK) == 0;
  if (traced) diag::record({diag::TraceEvent::Kind::kWaitBegins}, call);
  uint64_t record = 0;
  const bool came = read(descriptor, &record, sizeof record) == sizeof record;
  if (traced) diag::record({diag::TraceEvent::Kind::kWaitEnds}, call);
  return came ? record : 0;
}

UROCE_EXPORT int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  note_result(cq);
  note_result(cq_context);
  auto& events = *static_cast<verbs::CompChannel*>(channel);
  if (events.inherited() ? abi::failed(__func__, abi::inherited()) != 0 : next_event(__func__, events, *cq) != 0)
    return -1;
  *cq_context = (*cq)->cq_context;
  return 0;
}

UROCE_EXPORT void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) { acknowledge(cq->comp_events_completed, nevents); }

UROCE_EXPORT int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  note_result(event);
  return next_event(__func__, verbs::Context::of(context).events(), *event);
}

UROCE_EXPORT void ibv_ack_async_event(ibv_async_event* event) {
  switch (event->event_type) {
    case IBV_EVENT_CQ_ERR: return acknowledge(event->element.cq->async_events_completed, 1);
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED: return acknowledge(event->element.srq->events_completed, 1);
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_QP_LAST_WQE_REACHED: return acknowledge(event->element.qp->events_completed, 1);
    default: return;
  }
}
