#include "transport/srd/requester.h"

#include "engine/failure.h"
#include "inspect/fault/chaos.h"
#include "transport/srd/segments.h"

namespace uroce::srd {
namespace {

using Action = engine::RetryPolicy::Action;
using Stage = Request::Stage;

constexpr int32_t kPollsPerOvertaker = 4;
constexpr int32_t kMostOvertakers = 3;

Status no_receive(const engine::QpContext& qp, const engine::SendWqe& wqe) {
  if (qp.type == IBV_QPT_UD)
    return reject(rule::kNoReceive, "QP {:#x} has no receive posted", wqe.datagram().qpn.raw());
  return reject(rule::kSrdNotReady, "QP {:#x} had no receive posted, and rnr_retry is {}", wqe.datagram().qpn.raw(),
                qp.attr.rnr_retry);
}

}  // namespace

Requester::Requester(Service& service, engine::QpContext& qp, engine::SendQueue& queue, engine::Initiator& own,
                     Limits limits, uint32_t reorder_one_in)
    : service_(service),
      engine_(service.engine()),
      qp_(qp),
      queue_(queue),
      own_(own),
      delivery_(service, qp, own, limits),
      reorder_one_in_(qp.type != engine::kSrd ? 0 : (chaos::is_on() ? 2 : reorder_one_in)) {
  const ScopedLock lock{engine_.lock_of(own_.shard())};
  service_.add(qp_.id, *this);
}

Requester::~Requester() {
  const ScopedLock lock{engine_.lock_of(own_.shard())};
  service_.remove(qp_.id);
}

[[gnu::flatten]] void Requester::run() noexcept {
  while (qp_.state.is(IBV_QPS_RTS) && queue_.unfinished() > set_aside_) start(queue_.behind_front(set_aside_));
  // No poll will come to release it.
  if (held_ != nullptr && queue_.is_awaited()) release_held();
  end_turn();
}

void Requester::start(engine::SendWqe& wqe) {
  const uint32_t posted_at = queue_.finished() + set_aside_;
  if (wqe.opcode == engine::kWrDecided) [[unlikely]]
    return complete_as_decided(wqe, posted_at);
  Request& request = spare();
  request.posted_at = posted_at;
  if (--until_next_hold_ == 0 && holds_back(wqe)) [[unlikely]] {
    set_aside(request, wqe);
    request.stage = Stage::kHeld;
    held_ = &request;
    return;
  }
  {
    engine::EpochGuard epoch;
    const Answer answer = delivery_.attempt(wqe, request, epoch);
    if (answer.kind == Answer::Kind::kFinal) [[likely]] {
      complete(wqe, posted_at, answer);
    } else {
      set_aside(request, wqe);
      follow(request, answer);
    }
  }
  if (held_ != nullptr && (held_for_ -= kPollsPerOvertaker) <= 0) release_held();
}

// One draw decides how long this request is held, and how many pass before the next is.
bool Requester::holds_back(const engine::SendWqe& wqe) {
  chaos::Choice choice{chaos::Freedom::kSrdOvertaken, qp_.order, ++chances_to_hold_};
  until_next_hold_ = reorder_one_in_ == 0 ? UINT64_MAX : 1 + choice.below(2 * uint64_t{reorder_one_in_} - 1);
  if (held_ != nullptr || reorder_one_in_ == 0 || chances_to_hold_ == 1) return false;
  held_for_ = kPollsPerOvertaker * static_cast<int32_t>(1 + choice.below(kMostOvertakers));
  if (chaos::is_on()) [[unlikely]]
    choice.take(qp_.id, "{} {} on QP {:#x} was held for later requests to overtake", wqe.info().name, wqe.wr_id,
                qp_.qpn.raw());
  return true;
}

void Requester::release_held() {
  if (is_sending()) resume(*std::exchange(held_, nullptr));
}

// It stays free until it is set aside.
Request& Requester::spare() {
  if (free_.empty()) [[unlikely]]
    add_spare();
  return *free_.back();
}

void Requester::add_spare() {
  free_.reserve(queue_.depth());
  free_.push_back(&requests_.emplace_back(static_cast<AnswerListener&>(*this), queue_, requests_.size(),
                                          engine_.options().early_resend));
}

// Others may have been freed during its attempt.
void Requester::set_aside(Request& request, const engine::SendWqe& wqe) {
  free_.erase(std::find(free_.rbegin(), free_.rend(), &request).base() - 1);
  request.wqe = &queue_.copy_to(request.bytes.data(), wqe);
  ++set_aside_;
}

// Of a request that is on no list. False if it has to wait.
bool Requester::resume(Request& request) {
  engine::EpochGuard epoch;
  request.stage = Stage::kHeld;
  return follow(request, delivery_.attempt(*request.wqe, request, epoch));
}

// The same.
bool Requester::follow(Request& request, Answer answer) {
  switch (answer.kind) {
    case Answer::Kind::kFinal: return finish(request, answer), true;
    case Answer::Kind::kOnWire: return send_packets(request), true;
    case Answer::Kind::kInRing:
      request.stage = Stage::kInRing;
      if (request.ring->is_probing() || queue_.is_awaited()) request.ring->settle();
      return true;
    case Answer::Kind::kNotReady:
      if (may_wait_for_receive(request, Clock::now())) break;
      return finish(request, Answer::failure(EfaStatus::kRemoteNotReady, no_receive(qp_, *request.wqe))), true;
    case Answer::Kind::kUnanswered: {
      if (may_wait_for_answer(request, Clock::now())) break;
      const bool has_answered = delivery_.has_reached(request.wqe->datagram().route);
      return finish(request,
                    Answer::failure(has_answered ? EfaStatus::kUnresponsiveRemote : EfaStatus::kUnreachableRemote,
                                    answer.cause)),
             true;
    }
    case Answer::Kind::kDelayed: break;
  }
  request.stage = Stage::kWaiting;
  waiting_.push_back(&request);
  return false;
}

// Looking for a receive in shared memory costs nobody anything, so that goes on during the pause too.
bool Requester::may_wait_for_receive(Request& request, Instant now) {
  if (qp_.type == IBV_QPT_UD) return false;
  if (!std::exchange(request.was_not_ready, true)) queue_.count_not_ready(1);
  if (request.retries.is_paused()) request.retries.on_timer(now);
  if (request.retries.on_not_ready(now, qp_.attr.min_rnr_timer) == Action::kGiveUp) return false;
  if (request.retries.should_complain(now)) engine::warn_of_endless_wait(qp_, *request.wqe);
  return true;
}

bool Requester::may_wait_for_answer(Request& request, Instant now) {
  if (qp_.type == IBV_QPT_UD || request.retries.on_timer(now) == Action::kGiveUp) return false;
  request.retries.on_sent(now);
  return true;
}

void Requester::send_packets(Request& request) {
  roce::WireShard& shard = service_.wire().shard_of(qp_.qpn);
  if (!wire_) wire_.emplace(engine_, queue_, shard.outbox(), shard.connections().paths());
  request.stage = Stage::kOnWire;
  wire_->add(request, Clock::now());
  // A system call for each small message would cap a stream. The next answer sends what has gathered.
  has_packets_to_flush_ |=
      request.stage != Stage::kOnWire || !WireRequester::is_in_stream(request) || fault::hooks_enabled();
}

void Requester::on_response(const proto::Packet& packet, const engine::Route& from, Instant now) noexcept {
  if (!wire_ || qp_.unplugged || !is_sending()) return;
  wire_->on_response(packet, from, now);
  end_turn();
}

void Requester::on_answer(Request& request, Answer answer, const std::byte* fetched) noexcept {
  if (answer.kind == Answer::Kind::kNotReady) {
    if (may_wait_for_receive(request, Clock::now())) return;
    wire_->cancel(request);
    answer = Answer::failure(EfaStatus::kRemoteNotReady, no_receive(qp_, *request.wqe));
  }
  engine::SendWqe& wqe = *request.wqe;
  if (answer.status == EfaStatus::kOk && fetched != nullptr && wqe.info().fetches()) {
    if (const Status placed = place_fetched(own_, qp_, wqe, 0, {fetched, wqe.length}); !placed.ok())
      answer = Answer::failure(EfaStatus::kInvalidLkey, placed);
  }
  finish(request, answer);
  // This may be in the middle of an attempt, so the flush has to wait.
  if (qp_.state >= IBV_QPS_SQE) [[unlikely]]
    engine_.shards().retry_soon(own_.shard(), retry_, Clock::now());
}

// Takes it off its list. It must not be in a ring.
void Requester::withdraw(Request& request) {
  if (request.stage == Stage::kOnWire) wire_->cancel(request);
  if (request.stage == Stage::kWaiting) waiting_.erase(std::ranges::find(waiting_, &request));
  if (&request == held_) held_ = nullptr;
}

void Requester::finish(Request& request, Answer answer) {
  --set_aside_;
  complete(*request.wqe, request.posted_at, answer);
  request.stage = Stage::kFree;
  request.was_not_ready = false;
  request.retries.reset();
  free_.push_back(&request);
  if (set_aside_ == 0) engine::report_if_drained(engine_.self(), qp_);
}

void Requester::complete(const engine::SendWqe& wqe, uint32_t posted_at, Answer answer) {
  queue_.move_to_front(wqe, posted_at);
  answer.status == EfaStatus::kOk ? queue_.finish_front(IBV_WC_SUCCESS) : complete_in_error(wqe, answer);
}

void Requester::complete_in_error(const engine::SendWqe& wqe, Answer answer) {
  const ibv_wc_status status = proto::wc_status_of(answer.status);
  const auto code = static_cast<uint8_t>(answer.status);
  const auto origin = qp_.origin_of(wqe.posted_from);
  if (proto::is_remote(answer.status) && qp_.type == IBV_QPT_UD) {
    warn(origin, answer.cause, "a datagram from QP {:#x} was not delivered", qp_.qpn.raw());
    return queue_.finish_front(IBV_WC_SUCCESS);
  }
  if (!proto::is_remote(answer.status) && answer.status != EfaStatus::kFlushed) {
    engine::fail_send(engine_.self(), qp_, wqe, status, answer.cause);
  } else if (!answer.cause.ok()) {
    engine::record_failure(engine_.self(), qp_, answer.cause, true);
    diag::note_subject(qp_.id);
    explain(origin, answer.cause, "{} {} on QP {:#x} completed with {} (vendor_err {}), and the QP goes on",
            wqe.info().name, wqe.wr_id, qp_.qpn.raw(), engine::name_of(status), code);
  }
  queue_.finish_front(status, code);
}

// By a fault, or at the post, where it has been explained.
void Requester::complete_as_decided(const engine::SendWqe& wqe, uint32_t posted_at) {
  const auto status = static_cast<ibv_wc_status>(wqe.status);
  const EfaStatus code =
      wqe.vendor_error != 0 ? static_cast<EfaStatus>(wqe.vendor_error) : proto::efa_status_of(status);
  if (status != IBV_WC_SUCCESS && !proto::is_remote(code)) engine::fail_send(engine_.self(), qp_, wqe, status, {});
  queue_.move_to_front(wqe, posted_at);
  queue_.finish_front(status == IBV_WC_RETRY_EXC_ERR ? proto::wc_status_of(code) : status, static_cast<uint8_t>(code));
}

// A poll does a bounded amount of work.
void Requester::retry() noexcept {
  constexpr size_t kInVainPerPoll = 2;
  const bool is_poll = !engine_.shards().is_engine_thread();
  // The engine thread has to be told again when to come back, and among several tasks each takes its turn.
  if (!is_poll || held_ == nullptr) polls_drive_us_ = false;
  if (held_ != nullptr && (!is_poll || --held_for_ <= 0)) release_held();
  retry_waiting(is_poll ? kInVainPerPoll : SIZE_MAX);
  if (wire_ && is_sending()) {
    const Instant now = Clock::now();
    has_packets_to_flush_ |= now >= wire_->deadline();
    wire_->run_timers(now);
  }
  end_turn();
}

void Requester::retry_waiting(size_t most_in_vain) {
  for (size_t left = waiting_.size(); left > 0 && most_in_vain > 0 && is_sending(); --left) {
    Request& request = *waiting_.front();
    waiting_.pop_front();
    if (!resume(request)) --most_in_vain;
  }
}

void Requester::catch_up() noexcept {
  if (held_ != nullptr) release_held();
  retry_waiting(SIZE_MAX);
  has_packets_to_flush_ = wire_.has_value();
  end_turn();
}

void Requester::fail_requests_to(AhNumber ah) noexcept {
  catch_up();
  settle_rings();
  for (Request& request : requests_) {
    if (request.stage == Stage::kFree || request.wqe->datagram().ah != ah) continue;
    withdraw(request);
    finish(request,
           Answer::failure(EfaStatus::kFlushed, reject(rule::kAhDestroyed, "the last AH for {} was destroyed",
                                                       request.wqe->datagram().route.header.destination.text())));
  }
  end_turn();
}

void Requester::settle_rings() {
  for (Request& request : requests_) {
    if (request.stage == Stage::kInRing) request.ring->settle();
  }
}

void Requester::flush() {
  settle_rings();
  for (Request& request : requests_) {
    if (request.stage == Stage::kFree) continue;
    withdraw(request);
    finish(request, Answer::failure(EfaStatus::kFlushed, {}));
  }
  while (queue_.unfinished() != 0)
    complete(queue_.front(), queue_.finished(), Answer::failure(EfaStatus::kFlushed, {}));
}

// What is flushed here is purged from the CQ, since the QP is being reset.
void Requester::stop() noexcept {
  if (set_aside_ != 0) flush();
  if (wire_) service_.wire().shard_of(qp_.qpn).outbox().forget(qp_);
  wire_.reset();
  polls_drive_us_ = false;
  engine_.shards().remove(own_.shard(), retry_);
}

void Requester::flush_packets() {
  has_packets_to_flush_ = false;
  service_.wire().shard_of(qp_.qpn).finish_turn();
}

void Requester::end_turn() {
  if (qp_.state >= IBV_QPS_SQE && queue_.unfinished() != 0) [[unlikely]]
    flush();
  if (has_packets_to_flush_) flush_packets();
  engine::Shards& shards = engine_.shards();
  const Instant deadline = wire_ && set_aside_ != 0 && is_sending() ? wire_->deadline() : kNever;
  if (held_ != nullptr || !waiting_.empty()) {
    if (std::exchange(polls_drive_us_, true) && deadline == kNever) return;
    return shards.retry_soon(own_.shard(), retry_, std::min(deadline, Clock::now() + engine::kStandInDelay));
  }
  polls_drive_us_ = false;
  if (deadline != kNever) {
    shards.retry_at(own_.shard(), retry_, deadline);
  } else if (retry_.is_in_backlog()) {
    shards.remove(own_.shard(), retry_);
  }
}

}  // namespace uroce::srd
