#include "transport/local/requester.h"

#include "inspect/fault/chaos.h"

namespace uroce::local {

using engine::kStandInDelay;
using Action = engine::RetryPolicy::Action;

Requester::Requester(engine::Engine& engine, engine::DatagramWire& wire, engine::QpContext& qp,
                     engine::SendQueue& queue, engine::Initiator& own)
    : engine_(engine),
      qp_(qp),
      queue_(queue),
      shard_(own.shard()),
      connection_(engine, qp, own, *this),
      datagrams_(qp.type == IBV_QPT_UD ? std::make_unique<Datagrams>(engine, qp, own, wire) : nullptr) {}

[[gnu::flatten]] void Requester::run() noexcept {
  connection_.begin_burst();
  while (qp_.state.is(IBV_QPS_RTS) ? queue_.unfinished() > in_ring_ : may_go_on()) {
    engine::SendWqe& wqe = queue_.behind_front(in_ring_);
    if (in_ring_ != 0 && (wqe.has(IBV_SEND_FENCE) || wqe.info().is_local()) && !settle_before(wqe)) [[unlikely]]
      continue;
    const bool follows_others = in_ring_ != 0;
    engine::EpochGuard epoch;
    Step step = attempt(wqe, epoch);
    if (step.kind == Step::Kind::kInRing) {
      ++in_ring_;
      ring_ = &connection_.ring();
      if (hold_) [[unlikely]]
        end_hold();
      if (ring_->is_probing()) [[unlikely]]
        ring_->settle();
      continue;
    }
    if (follows_others && !settle_before(wqe)) [[unlikely]]
      continue;
    if (step.kind != Step::Kind::kFinished) [[unlikely]] {
      step = wait(step);
      if (step.kind != Step::Kind::kFinished) return;
    }
    finish_front(step);
  }
  if (is_in_backlog()) [[unlikely]]
    engine_.shards().remove(shard_, *this);
  if (in_ring_ != 0 && queue_.is_awaited()) [[unlikely]]
    ring_->settle();
}

// Outside RTS. Draining finishes what has begun, and no more.
[[gnu::noinline]] bool Requester::may_go_on() {
  const ibv_qp_state state = qp_.state;
  if (state == IBV_QPS_RTS) return queue_.unfinished() > in_ring_;
  if (state == IBV_QPS_SQD && hold_) return true;
  stop();
  while (qp_.state >= IBV_QPS_SQE && queue_.unfinished() != 0) queue_.finish_front(IBV_WC_WR_FLUSH_ERR);
  return false;
}

// False if one of the requests before it has failed, or must be tried again.
[[gnu::noinline]] bool Requester::settle_before(const engine::SendWqe& wqe) {
  if (in_ring_ != 0) {
    const diag::ReasonKept meanwhile;
    ring_->settle();
  }
  return &queue_.front() == &wqe && qp_.state < IBV_QPS_SQE;
}

void Requester::finish_front(Step step) {
  auto status = static_cast<ibv_wc_status>(step.status);
  if (status != IBV_WC_SUCCESS) [[unlikely]]
    status = engine::fail_send(engine_.self(), qp_, queue_.front(), status, step.cause);
  if (hold_) [[unlikely]]
    end_hold();
  queue_.finish_front(status);
}

[[gnu::flatten, gnu::noinline]] void Requester::on_copy_ended(Outcome outcome, Status cause,
                                                              const std::byte* fetched) noexcept {
  --in_ring_;
  engine::SendWqe& wqe = queue_.front();
  if (outcome == Outcome::kLost) [[unlikely]]
    return engine_.shards().retry_soon(shard_, *this, Clock::now());
  if (qp_.state >= IBV_QPS_SQE && qp_.shared.failure != shm::Failure::State::kNone) [[unlikely]]
    return queue_.finish_front(IBV_WC_WR_FLUSH_ERR);
  if (outcome == Outcome::kRefused && qp_.type != IBV_QPT_UC) [[unlikely]] {
    finish_front(Step::failure(IBV_WC_REM_ACCESS_ERR, cause));
  } else {
    finish_front(wqe.info().fetches() ? connection_.place_fetched(wqe, fetched) : Step::success());
  }
  if (in_ring_ == 0) engine::report_if_drained(engine_.self(), qp_);
}

Step Requester::attempt(engine::SendWqe& wqe, engine::EpochGuard& epoch) {
  if (hold_) [[unlikely]] {
    if (const auto step = check_timers()) return *step;
  }
  if (wqe.info().is_local()) [[unlikely]]
    return run_locally(wqe);
  if ((wqe.flags & engine::kOvertakable) != 0) [[unlikely]]
    return let_others_overtake(wqe);
  return datagrams_ ? datagrams_->attempt(wqe, connection_.next_psn, epoch) : connection_.attempt(wqe, epoch);
}

bool Requester::may_overtake(engine::SendWqe& later, engine::SendWqe& earlier) const {
  if (later.has(IBV_SEND_FENCE) || qp_.state != IBV_QPS_RTS) return false;
  if (!earlier.info().fetches()) return later.opcode == IBV_WR_RDMA_WRITE && connection_.has_relaxed_ordering(later);
  if (!later.info().is_atomic()) return later.info().carries_data();
  // Results arrive in order, so an atomic's must not go where the READ's will.
  const auto shares_bytes = [&](const ibv_sge& result) {
    return std::ranges::any_of(std::span{earlier.sges(), earlier.sge_count}, [&](const ibv_sge& sge) {
      return sge.addr < result.addr + result.length && result.addr < sge.addr + sge.length;
    });
  };
  return qp_.attr.max_rd_atomic > 1 && std::ranges::none_of(std::span{later.sges(), later.sge_count}, shares_bytes);
}

// The request at the front is accepted in its turn, and its bytes move after those of the requests behind it. They all
// complete in order. Gives the step of the one that is then at the front.
Step Requester::let_others_overtake(engine::SendWqe& wqe) {
  std::optional<engine::LateCopy> late;
  Step last = connection_.attempt_late(wqe, late);
  if (!late) return last;
  uint32_t overtakers = 0;
  while (last.status == IBV_WC_SUCCESS && overtakers + 1 < queue_.unfinished()) {
    engine::SendWqe& next = queue_.behind_front(overtakers + 1);
    engine::EpochGuard epoch;
    const Step step = may_overtake(next, wqe) ? connection_.attempt(next, epoch) : Step::delayed();
    if (step.kind != Step::Kind::kFinished) break;
    engine::note_overtaking(qp_, wqe, next);
    last = step;
    ++overtakers;
  }
  if (overtakers == 0) return connection_.make_late_copy(wqe, *late);
  chaos::pause();
  if (const Step first = connection_.make_late_copy(wqe, *late); first.status != IBV_WC_SUCCESS) return first;
  const diag::ReasonKept of_the_last;
  for (; overtakers > 0; --overtakers) queue_.finish_front(IBV_WC_SUCCESS);
  return last;
}

// The wire resends an unanswered request only when a timer runs out, and so do we.
[[gnu::noinline]] std::optional<Step> Requester::check_timers() {
  if (!hold_->is_unanswered) return std::nullopt;
  const Action action = hold_->retries.on_timer(Clock::now());
  if (action == Action::kWait) return Step::unanswered({});
  if (action == Action::kGiveUp) {
    return Step::failure(IBV_WC_RETRY_EXC_ERR,
                         reject(*hold_->silence.broken, "{} tries got no answer: {}\n  {}", hold_->retries.timeouts(),
                                std::string_view{hold_->silence_reason}, engine::describe_timeout(qp_)));
  }
  queue_.count_resent(1);
  hold_->is_unanswered = false;
  return std::nullopt;
}

[[gnu::noinline]] Step Requester::run_locally(engine::SendWqe& wqe) {
  connection_.place_writes_before(wqe);
  const auto result = hold().local.attempt(engine_, qp_, wqe);
  if (!result) return Step::delayed();
  if (wqe.opcode == engine::kWrDecided && (wqe.flags & engine::kRefusedByPeer) != 0)
    connection_.fail_peer(result->status);
  return result->status == IBV_WC_SUCCESS ? Step::success() : Step::failure(result->status, result->cause);
}

Requester::Hold& Requester::hold() {
  if (!hold_) hold_.emplace(Hold{{qp_.attr, engine_.options().early_resend}});
  return *hold_;
}

// Returns a finished step if the wait is over.
[[gnu::noinline]] Step Requester::wait(Step step) {
  const Instant now = Clock::now();
  Hold& held = hold();
  if (step.kind == Step::Kind::kNotReady) return wait_for_receive(now);
  if (step.kind == Step::Kind::kDelayed) {
    if (datagrams_ && qp_.state == IBV_QPS_RTS && engine_.options().datagram_read_ahead) datagrams_->read_ahead(queue_);
    engine_.shards().retry_soon(shard_, *this, now + kStandInDelay);
    return step;
  }
  if (!step.cause.ok()) {
    held.silence = step.cause;
    held.silence_reason = diag::noted_reason();
  }
  held.is_unanswered = true;
  held.retries.on_sent(now);
  engine_.shards().retry_at(shard_, *this, held.retries.deadline());
  return step;
}

// Looking for a receive costs nobody anything, so we also do that during the pause that the responder asks for.
Step Requester::wait_for_receive(Instant now) {
  engine::RetryPolicy& retries = hold_->retries;
  if (!std::exchange(hold_->was_not_ready, true)) queue_.count_not_ready(1);
  if (retries.is_paused()) retries.on_timer(now);
  if (retries.on_not_ready(now, connection_.peers_rnr_timer()) == Action::kGiveUp)
    return Step::failure(IBV_WC_RNR_RETRY_EXC_ERR, engine::out_of_rnr_retries(qp_));
  if (retries.should_complain(now)) engine::warn_of_endless_wait(qp_, queue_.front());
  const Instant stand_in = now + kStandInDelay;
  engine_.shards().retry_soon(shard_, *this,
                              retries.waits_for_ever_for_receive() ? stand_in : std::min(retries.deadline(), stand_in));
  return Step::not_ready();
}

[[gnu::noinline]] void Requester::end_hold() {
  hold_.reset();
  engine_.shards().remove(shard_, *this);
  engine::report_if_drained(engine_.self(), qp_);
}

[[gnu::noinline]] void Requester::stop() noexcept {
  if (in_ring_ != 0) ring_->settle();
  if (datagrams_) datagrams_->abandon();
  connection_.abandon();
  hold_ ? end_hold() : engine_.shards().remove(shard_, *this);
}

}  // namespace uroce::local
