#include "direct/requester.h"

#include "nic/names.h"
#include "wire/timers.h"

namespace uroce::direct {
namespace {

// How soon the progress thread retries for a program that is not polling. Sooner would take a core from one that is.
constexpr std::chrono::microseconds kStandInDelay{1000};

}  // namespace

Requester::Requester(nic::Nic& nic, Backlog& backlog, nic::QpContext& qp, nic::SendQueue& queue, nic::Stripe stripe)
    : nic_(nic),
      backlog_(backlog),
      qp_(qp),
      queue_(queue),
      stripe_(stripe),
      connection_(nic, qp, {nic.self().slot(), stripe}),
      datagrams_(nic, qp, {nic.self().slot(), stripe}) {}

[[gnu::flatten]] void Requester::run() noexcept {
  connection_.begin_burst();
  while (queue_.unfinished() != 0) {
    const ibv_qp_state state = qp_.state.load(std::memory_order_relaxed);
    if (state != IBV_QPS_RTS) [[unlikely]] {
      if (state == IBV_QPS_ERR || state == IBV_QPS_SQE) {
        stop();
        queue_.finish_front(IBV_WC_WR_FLUSH_ERR);
        continue;
      }
      if (state != IBV_QPS_SQD || !hold_) return stop();  // Draining finishes what has begun, and no more.
    }
    nic::SendEntry& entry = queue_.front();
    Step step = attempt(entry);
    if (step.kind != Step::Kind::kFinished) [[unlikely]] {
      step = wait(step);
      if (step.kind != Step::Kind::kFinished) return;
    }
    if (step.status != IBV_WC_SUCCESS) [[unlikely]]
      fail(entry, step);
    if (hold_) [[unlikely]]
      end_hold();
    queue_.finish_front(static_cast<ibv_wc_status>(step.status));
  }
}

Step Requester::attempt(nic::SendEntry& entry) {
  if (hold_ && hold_->timeout_at) [[unlikely]] {
    // The wire resends only when its timer runs out, and so do we.
    if (Clock::now() < *hold_->timeout_at) return Step::unanswered({});
    if (hold_->retries_left == 0) {
      return Step::failure(IBV_WC_RETRY_EXC_ERR,
                           reject(*hold_->silence.broken, "{} tries got no answer: {}", qp_.attr.retry_cnt + 1,
                                  std::string_view{hold_->silence_reason}));
    }
    --hold_->retries_left;
    hold_->timeout_at.reset();
  }
  if (qp_.type == IBV_QPT_UD) return datagrams_.attempt(entry);
  return entry.info().is_local() ? run_locally(entry) : connection_.attempt(entry);
}

// Completes only once no peer is still using what it withdrew.
[[gnu::noinline]] Step Requester::run_locally(const nic::SendEntry& entry) {
  const bool binding = entry.info().operation == nic::Operation::kBind;
  if (!hold_) {
    const Status status = binding ? nic_.keys().begin_bind(entry.binding, qp_)
                                  : nic::invalidate_window(nic_.segment(), entry.immediate, qp_.pd, qp_.qpn);
    if (!status.ok()) return Step::failure(IBV_WC_MW_BIND_ERR, status);
    hold().revoked = nic_.visitors().snapshot();
  }
  if (auto& revoked = hold().revoked; revoked && !revoked->all_left()) return Step::delayed();
  const Status status = binding ? nic_.keys().finish_bind(entry.binding, qp_) : Status{};
  return status.ok() ? Step::success() : Step::failure(IBV_WC_MW_BIND_ERR, status);
}

Requester::Hold& Requester::hold() {
  if (!hold_) hold_.emplace().retries_left = qp_.attr.retry_cnt;
  return *hold_;
}

// Returns a finished step if the wait is over.
[[gnu::noinline]] Step Requester::wait(Step step) {
  const Instant now = Clock::now();
  Hold& held = hold();
  if (step.kind == Step::Kind::kNotReady) return wait_for_receive(now);
  if (step.kind == Step::Kind::kDelayed) {
    backlog_.retry_soon(stripe_, ticket_, now + kStandInDelay);
    return step;
  }
  if (!step.cause.ok()) {
    held.silence = step.cause;
    held.silence_reason = diag::noted_reason();
  }
  return wait_for_timeout(now);
}

// We retry as often as we can; the RNR timer only decides when the tries are used up.
Step Requester::wait_for_receive(Instant now) {
  const uint8_t retries = qp_.attr.rnr_retry;
  auto& deadline = hold().rnr_deadline;
  if (!deadline)
    deadline = retries == wire::kRetryForever ? kNever : now + wire::rnr_delay(connection_.peers_rnr_timer()) * retries;
  if (now >= *deadline) {
    return Step::failure(
        IBV_WC_RNR_RETRY_EXC_ERR,
        reject(rule::kNoReceive, "QP {:#x} had no receive posted, and rnr_retry is {}", qp_.attr.dest_qp_num, retries));
  }
  backlog_.retry_soon(stripe_, ticket_, std::min(*deadline, now + kStandInDelay));
  return Step::not_ready();
}

Step Requester::wait_for_timeout(Instant now) {
  auto& timeout_at = hold().timeout_at;
  if (!timeout_at) timeout_at = qp_.attr.timeout == 0 ? kNever : now + wire::ack_timeout(qp_.attr.timeout);
  backlog_.retry_at(stripe_, ticket_, *timeout_at);
  return Step::unanswered({});
}

[[gnu::noinline]] void Requester::fail(const nic::SendEntry& entry, Step step) {
  explain(step.cause, "{} {} on QP {:#x} completed with {}", entry.info().name, entry.wr_id, qp_.qpn.raw(),
          nic::name_of(static_cast<ibv_wc_status>(step.status)));
  if ((nic::type_bit(qp_.type) & nic::kReliableTypes) != 0) {
    nic::fail_qp(nic_.self(), qp_);
    return;
  }
  // An unreliable QP goes on receiving.
  for (ibv_qp_state state = qp_.state;
       nic::can_receive(state) && !qp_.state.compare_exchange_weak(state, IBV_QPS_SQE);) {
  }
}

[[gnu::noinline]] void Requester::end_hold() {
  hold_.reset();
  backlog_.remove(stripe_, ticket_);
  if (qp_.state == IBV_QPS_SQD && qp_.attr.en_sqd_async_notify != 0) nic_.self().raise_event(qp_, IBV_EVENT_SQ_DRAINED);
}

[[gnu::noinline]] void Requester::stop() noexcept {
  if (!hold_) return;
  connection_.abandon();
  datagrams_.abandon();
  end_hold();
}

}  // namespace uroce::direct
