#include "transport/local/requester.h"

#include "proto/timers.h"

namespace uroce::local {
namespace {

// How soon the engine thread retries for a program that is not polling. Sooner would take a core from one that is.
constexpr std::chrono::microseconds kStandInDelay{1000};

}  // namespace

Requester::Requester(engine::Engine& engine, Backlog& backlog, engine::DatagramWire& wire, engine::QpContext& qp,
                     engine::SendQueue& queue, engine::Shard shard)
    : engine_(engine),
      backlog_(backlog),
      qp_(qp),
      queue_(queue),
      shard_(shard),
      connection_(engine, qp, {engine.self().peer_id(), shard}),
      datagrams_(engine, qp, {engine.self().peer_id(), shard}, wire) {}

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
    engine::SendWqe& entry = queue_.front();
    const engine::DeferredDoorbell after_our_completion;
    Step step = attempt(entry);
    if (step.kind != Step::Kind::kFinished) [[unlikely]] {
      step = wait(step);
      if (step.kind != Step::Kind::kFinished) return;
    }
    if (step.status != IBV_WC_SUCCESS) [[unlikely]]
      engine::fail_send(engine_.self(), qp_, entry, static_cast<ibv_wc_status>(step.status), step.cause);
    if (hold_) [[unlikely]]
      end_hold();
    queue_.finish_front(static_cast<ibv_wc_status>(step.status));
  }
}

Step Requester::attempt(engine::SendWqe& entry) {
  if (hold_ && hold_->timeout_at) [[unlikely]] {
    // The wire resends only when its timer runs out, and so do we.
    if (Clock::now() < *hold_->timeout_at) return Step::unanswered({});
    if (hold_->retries_left == 0) {
      return Step::failure(IBV_WC_RETRY_EXC_ERR,
                           reject(*hold_->silence.broken, "{} tries got no answer: {}", qp_.attr.retry_cnt + 1,
                                  std::string_view{hold_->silence_reason}));
    }
    --hold_->retries_left;
    queue_.counters().add(diag::Counter::kResent);
    hold_->timeout_at.reset();
  }
  if (entry.info().is_local()) [[unlikely]]
    return run_locally(entry);
  return qp_.type == IBV_QPT_UD ? datagrams_.attempt(entry, connection_.next_psn) : connection_.attempt(entry);
}

[[gnu::noinline]] Step Requester::run_locally(const engine::SendWqe& entry) {
  const auto result = hold().local.attempt(engine_, qp_, entry);
  if (!result) return Step::delayed();
  if (entry.opcode == engine::kWrDecided && (entry.flags & engine::kRefusedByPeer) != 0)
    connection_.fail_peer(result->status);
  return result->status == IBV_WC_SUCCESS ? Step::success() : Step::failure(result->status, result->cause);
}

Requester::Hold& Requester::hold() {
  if (!hold_) hold_ = Hold{.retries_left = qp_.attr.retry_cnt};
  return *hold_;
}

// Returns a finished step if the wait is over.
[[gnu::noinline]] Step Requester::wait(Step step) {
  const Instant now = Clock::now();
  Hold& held = hold();
  if (step.kind == Step::Kind::kNotReady) return wait_for_receive(now);
  if (step.kind == Step::Kind::kDelayed) {
    if (qp_.type == IBV_QPT_UD && qp_.state == IBV_QPS_RTS) datagrams_.read_ahead(queue_);
    backlog_.retry_soon(shard_, ticket_, now + kStandInDelay);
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
  if (!deadline) {
    deadline =
        retries == proto::kRetryForever ? kNever : now + proto::rnr_delay(connection_.peers_rnr_timer()) * retries;
    hold().complain_at = retries == proto::kRetryForever ? now + engine::kLongWait : kNever;
    queue_.counters().add(diag::Counter::kNotReady);
  }
  if (now >= hold().complain_at) {
    hold().complain_at = kNever;
    engine::warn_of_endless_wait(qp_, queue_.front());
  }
  if (now >= *deadline) {
    return Step::failure(
        IBV_WC_RNR_RETRY_EXC_ERR,
        reject(rule::kNoReceive, "QP {:#x} had no receive posted, and rnr_retry is {}", qp_.attr.dest_qp_num, retries));
  }
  backlog_.retry_soon(shard_, ticket_, std::min(*deadline, now + kStandInDelay));
  return Step::not_ready();
}

Step Requester::wait_for_timeout(Instant now) {
  auto& timeout_at = hold().timeout_at;
  if (!timeout_at) timeout_at = qp_.attr.timeout == 0 ? kNever : now + proto::ack_timeout(qp_.attr.timeout);
  backlog_.retry_at(shard_, ticket_, *timeout_at);
  return Step::unanswered({});
}

[[gnu::noinline]] void Requester::end_hold() {
  hold_.reset();
  backlog_.remove(shard_, ticket_);
  engine::report_if_drained(engine_.self(), qp_);
}

[[gnu::noinline]] void Requester::stop() noexcept {
  datagrams_.abandon();
  express().close();
  express().forget_pocket();
  if (!hold_) return;
  connection_.abandon();
  end_hold();
}

}  // namespace uroce::local
