#include "verbs/request_faults.h"

#include "engine/failure.h"
#include "engine/names.h"
#include "engine/retry.h"

namespace uroce::verbs {
namespace {

using Action = engine::RetryPolicy::Action;

constexpr Duration kForEver = std::chrono::years{10};

}  // namespace

void replace_with(ibv_wc_status status, engine::SendWqe& entry) {
  entry.opcode = engine::kWrDecided;
  entry.status = status;
  entry.vendor_error = 0;
  entry.length = 0;
  entry.flags &= IBV_SEND_SIGNALED | engine::kObserved;
}

void RequestFaults::decide(engine::SendWqe& entry, ibv_wc_status status, const fault::Spec& cause) {
  if (status != IBV_WC_SUCCESS) {
    engine::record_failure(context_.engine().self(), qp_,
                           reject(rule::kFaultInjected, "{}", std::string_view{cause.text}), true);
  }
  replace_with(status, entry);
  if (is_reliable() && status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_REM_OP_ERR)
    entry.flags |= engine::kRefusedByPeer;
  if (status == IBV_WC_FATAL_ERR) engine::raise_event(context_.engine().self(), qp_.shared, qp_.id, IBV_EVENT_QP_FATAL);
}

// The responder's timer is not known here, so ours stands in.
Duration RequestFaults::force_not_ready(engine::SendWqe& entry, const fault::Occasion& occasion) {
  const bool takes_receive = entry.info().operation == engine::Operation::kSend || entry.info().immediate;
  const fault::Spec* fault = takes_receive ? fault::injector().hit(fault::Kind::kRnr, occasion) : nullptr;
  if (fault == nullptr) return {};
  if (!is_reliable()) {
    decide(entry, IBV_WC_SUCCESS, *fault);
    return {};
  }
  const Duration pause = proto::rnr_delay(qp_.attr.min_rnr_timer);
  const int64_t waits = std::max<int64_t>((fault->time.value_or(pause) + pause - Duration{1}) / pause, 1);
  engine::RetryPolicy retries{qp_.attr, {}};
  for (int64_t wait = 0; wait < waits && !retries.waits_for_ever_for_receive(); ++wait) {
    const Instant now = Instant{} + pause * wait;
    retries.on_timer(now);
    if (retries.on_not_ready(now, qp_.attr.min_rnr_timer) != Action::kGiveUp) continue;
    decide(entry, IBV_WC_RNR_RETRY_EXC_ERR, *fault);
    queue_.count_not_ready(wait + 1);
    return pause * wait;
  }
  queue_.count_not_ready(waits);
  return pause * waits;
}

// For a QP that was connected before the fault came, or whose GID never takes the wire. A message is one packet.
Duration RequestFaults::lose_in_shared_memory(engine::SendWqe& entry, fault::Occasion occasion) {
  const engine::Route& route = engine::addressee_of(qp_, entry).route;
  const bool takes_wire =
      route.on_wire || (engine::is_datagram_type(qp_.type) && context_.runtime().wire().is_always_taken() &&
                        route.is_local() && !route.needs_raw_frames());
  if (takes_wire || entry.info().is_local()) return {};
  fault::Injector& faults = fault::injector();
  engine::RetryPolicy retries{qp_.attr, context_.engine().options().early_resend};
  Instant now{};  // As it would be on the wire, counted from the post.
  for (;; ++occasion.attempt) {
    const fault::Spec* loss = faults.hit(fault::Kind::kDrop, occasion);
    if (loss == nullptr) loss = faults.hit(fault::Kind::kCorrupt, occasion);
    if (loss == nullptr) break;
    if (!is_reliable()) {
      decide(entry, IBV_WC_SUCCESS, *loss);
      return {};
    }
    retries.on_sent(now);
    now = retries.deadline();
    if (now == kNever) return kForEver;
    if (retries.on_timer(now) == Action::kGiveUp) {
      decide(entry, IBV_WC_RETRY_EXC_ERR, *loss);
      return now.time_since_epoch();
    }
    queue_.count_resent(1);
  }
  const fault::Spec* delay = faults.hit(fault::Kind::kDelay, occasion);
  return now.time_since_epoch() + (delay != nullptr ? delay->time.value_or(Duration{}) : Duration{});
}

Duration RequestFaults::apply(engine::SendWqe& entry) {
  const fault::Occasion occasion{
      {context_.device().name, qp_.order, qp_.qpn, entry.info().name}, "request", ++requests_};
  // The engine thread brings an incident about before it releases anything.
  const Duration for_incident{fault::injector().count_request(occasion) ? 1 : 0};
  if (const fault::Spec* fault = fault::injector().hit(fault::Kind::kCompletion, occasion)) {
    decide(entry, static_cast<ibv_wc_status>(fault->status), *fault);
    return for_incident;
  }
  const Duration not_ready = force_not_ready(entry, occasion);
  return for_incident + not_ready + lose_in_shared_memory(entry, occasion);
}

}  // namespace uroce::verbs
