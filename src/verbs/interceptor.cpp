#include "verbs/interceptor.h"

#include "inspect/fault/chaos.h"
#include "inspect/hooks/remote_bytes.h"
#include "inspect/hooks/tracing.h"

namespace uroce::verbs {
namespace {

using namespace std::chrono_literals;
using chaos::Freedom;

// Long enough that a program which does not wait for the completion gets ahead of its request. As on a link, a long
// one takes longer, so that other QPs overtake it.
Duration time_in_flight(const engine::SendWqe& entry) { return 50us + std::min<Duration>(1ns * entry.length, 2ms); }

// Under --strict the engine thread leaves a request to the pollers for this long, so that it seldom takes their core.
// One that follows others can wait longer: unless the program is still busy posting, it leaves with the first of them.
Duration left_to_pollers(size_t held_before) { return 200us * std::min<int64_t>(1 + held_before, 10); }

constexpr Duration kLongestWaitForPoll = 20ms;

}  // namespace

Interceptor::Interceptor(Context& context, engine::QpContext& qp, engine::SendQueue& queue, const engine::Shard& shard,
                         engine::Transport* const& transport)
    : context_(context),
      qp_(qp),
      queue_(queue),
      shard_(shard),
      transport_(transport),
      audit_(context.runtime().audit()),
      is_strict_(context.runtime().settings().strict),
      delays_completions_(chaos::is_on() && !context.profile().send_completes_first),
      faults_(context, qp, queue) {
  queue.set_observer(this);
}

void Interceptor::forget() {
  held_.clear();
  late_completions_.clear();
  unschedule();
}

void Interceptor::audit_post(engine::SendWqe& entry, uint32_t position) {
  if (entry.info().fetches()) entry.flags |= engine::kObserved;
  audit_->on_send(qp_, entry, position,
                  is_strict_ ? inspect::remote_bytes_of(context_.engine(), shard_, qp_, entry) : std::nullopt);
}

void Interceptor::hold_chaotically(engine::SendWqe& entry, Held& held) {
  if (delays_completions_) entry.flags |= engine::kObserved;
  const bool is_read = entry.opcode == IBV_WR_RDMA_READ;
  if (qp_.type == IBV_QPT_RC && (is_read || entry.opcode == IBV_WR_RDMA_WRITE) &&
      !chaos::Choice{is_read ? Freedom::kReadOvertaken : Freedom::kWriteOvertaken, qp_.order, requests_}.one_in(4))
    entry.flags |= engine::kOvertakable;
  chaos::Choice choice{Freedom::kLateRequest, qp_.order, requests_};
  if (choice.one_in(4)) return;
  const auto delay = choice.delay(std::chrono::ceil<std::chrono::microseconds>(2 * time_in_flight(entry)));
  choice.take(qp_.id, "{} {} on QP {:#x} was held back for at least {} us", entry.info().name, entry.wr_id,
              qp_.qpn.raw(), delay.count());
  held.latest = held.due += delay;
  // For a program that sleeps a while in place of waiting for the completion.
  if (entry.has(IBV_SEND_SIGNALED) && choice.one_in(12)) held.latest += kLongestWaitForPoll;
}

// So that another thread can take the completion before the post has returned.
void Interceptor::return_late() {
  chaos::Choice choice{Freedom::kEarlyCompletion, qp_.order, requests_};
  if (!choice.one_in(2)) return;
  choice.take(qp_.id, "a request on QP {:#x} was carried out well before its post returned", qp_.qpn.raw());
  chaos::pause();
}

void Interceptor::admit(uint32_t count) {
  const void* site = diag::CallSite::keep(nullptr);
  Instant now{};
  for (; count > 0; --count) {
    engine::SendWqe& entry = queue_.past_end(0);
    const uint32_t position = queue_.posted();
    queue_.commit_unseen();
    ++requests_;
    entry.posted_from = site != nullptr ? site : entry.posted_from;
    inspect::trace_send(qp_, entry);
    if (audit_ != nullptr) audit_post(entry, position);
    const Duration by_fault = is_flushing() ? Duration{} : faults_.apply(entry);
    now = Clock::now();
    Held held{now, now, by_fault != Duration{} ? now + by_fault : Instant{}};
    if (is_strict_) held.latest = (held.due += time_in_flight(entry)) + left_to_pollers(held_.size());
    if (chaos::is_on()) hold_chaotically(entry, held);
    held_.push_back(held);
  }
  release_due(now, Instant{}, false);
  transport_->run();
  if (chaos::is_on() && held_.empty()) return_late();
}

void Interceptor::release_first() {
  const uint32_t position = queue_.posted() - held_.size();
  engine::SendWqe& entry = queue_.past_end(-held_.size());
  if (is_strict_ && !is_flushing()) {
    const auto remote = inspect::remote_bytes_of(context_.engine(), shard_, qp_, entry);
    if (!audit_->before_sending(qp_, position, remote ? remote->digest : std::nullopt))
      replace_with(IBV_WC_LOC_PROT_ERR, entry);
  }
  held_.pop_front();
  queue_.reveal_next();
}

void Interceptor::release_due(Instant now, Instant faults_until, bool catches_up) {
  const bool is_all_due = catches_up || is_flushing();
  for (; !late_completions_.empty() && (is_all_due || late_completions_.front().due <= now);
       late_completions_.pop_front())
    queue_.report(*late_completions_.front().entry);
  // What is to overtake a request has to leave with it.
  for (bool follows = false; !held_.empty(); release_first()) {
    const auto [due, latest, fault_ends] = held_.front();
    if (!is_flushing() && (fault_ends > faults_until || (due > now && !is_all_due && !follows))) break;
    follows = follows || (queue_.past_end(-held_.size()).flags & engine::kOvertakable) != 0;
  }
  Instant next = late_completions_.empty() ? kNever : late_completions_.front().due;
  if (!held_.empty() && held_.front().fault_ends != Instant{}) {
    context_.engine().handle_events_by(std::max(held_.front().due, held_.front().fault_ends), qp_.id);
  } else if (!held_.empty()) {
    next = std::min(next, queue_.is_awaited() ? held_.front().due : held_.front().latest);
  }
  next == kNever ? unschedule() : context_.engine().shards().retry_soon(shard_, *this, next);
}

void Interceptor::release(Instant now, bool catches_up) { release_due(now, now, catches_up); }

void Interceptor::run() noexcept {
  const size_t held = held_.size();
  Instant now = Clock::now();
  // The engine thread also comes by when it wakes for other work, such as the wire's timers. That is no poll.
  if (held != 0 && late_completions_.empty() && !queue_.is_awaited() && context_.engine().shards().is_engine_thread()) {
    const Held& first = held_.front();
    if (first.latest - first.due >= kLongestWaitForPoll && now < first.latest) now = std::min(now, first.due - 1ns);
  }
  release_due(now, Instant{}, false);
  if (held_.size() != held) transport_->run();
}

bool Interceptor::on_finished(engine::SendWqe& entry, uint32_t position, bool has_completion) noexcept {
  const bool has_succeeded = !has_completion || entry.status == IBV_WC_SUCCESS;
  if (audit_ != nullptr && entry.info().fetches() && has_succeeded) audit_->on_fetched(qp_, position);
  if (!delays_completions_ || !has_completion) return false;
  chaos::Choice choice{Freedom::kLateCompletion, qp_.order, ++completions_};
  const auto delay = has_succeeded && choice.one_in(2) ? choice.delay(200us) : 0us;
  if (delay == 0us && late_completions_.empty()) return false;
  if (delay != 0us)
    choice.take(qp_.id, "{} {} on QP {:#x} completed {} us after it was done", entry.info().name, entry.wr_id,
                qp_.qpn.raw(), delay.count());
  late_completions_.push_back({&entry, Clock::now() + delay});
  context_.engine().shards().retry_soon(shard_, *this, late_completions_.front().due);
  return true;
}

}  // namespace uroce::verbs
