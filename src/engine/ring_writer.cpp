#include "engine/ring_writer.h"

#include "diag/explain.h"
#include "engine/cq_events.h"
#include "engine/keys.h"
#include "engine/receive_list.h"
#include "inspect/fault/chaos.h"

namespace uroce::engine {
namespace {

using namespace std::chrono_literals;
using Outcome = RingWaiter::Outcome;

// About two system calls.
constexpr Duration kPatience = 4us;
// An engine thread that is spinning has other things to look at now and then.
constexpr Duration kPatienceWhileAttended = 20us;
// A program may watch a receive's buffer and never poll. Its engine thread is asked to serve after this long.
constexpr Duration kLongestUnpolled = 10ms;
constexpr uint32_t kMessagesBeforeRing = 16;
constexpr uint32_t kShortestShunning = 16;
constexpr uint32_t kLongestShunning = 16 << 10;

}  // namespace

// Under --chaos the initiator makes each copy, in an order of its own.
void RingWriter::ask_for_ring() {
  if (chaos::is_on() || target_.is_ours() || !target_.shares_thread_ids() || entries_ != nullptr) return;
  if (const Process::RingGrant grant = target_.ring_grant(shard_); grant.ring != Offset::kNone) return open(grant);
  // Again now and then, since the target may have had none to spare.
  if (++messages_without_ring_ % kLongestShunning == kMessagesBeforeRing)
    target_.send({shm::Note::Kind::kWantRing, static_cast<uint32_t>(shard_)});
}

void RingWriter::open(Process::RingGrant grant) {
  const auto [index, ring] = grant;
  entries_.reset(new (std::nothrow) std::array<Entry, CopyRing::kLines>);
  if (entries_ == nullptr) return;
  ring_ = target_.shared().at<CopyRing>(ring);
  index_ = index;
  watch_bit_ = uint64_t{1} << index % 64;
  next_ = reaped_ = served_ = kFirstRingPosition;
}

// A stream that keeps finding nobody there wakes the target's engine thread.
bool RingWriter::may_probe() {
  constexpr Duration kLongestGapInStream = 10us;
  if (ring_->attended.load(std::memory_order_relaxed) != 0 || shunned_for_ == 0) return true;
  if (--shunned_for_ == next_shunning_ / 2 &&
      Clock::now() - shunned_since_ < kLongestGapInStream * (next_shunning_ / 2))
    target_.send({shm::Note::Kind::kStayAwake, index_});
  return false;
}

Duration RingWriter::patience() const {
  return ring_ != nullptr && ring_->attended.load(std::memory_order_relaxed) != 0 ? kPatienceWhileAttended : kPatience;
}

void RingWriter::distrust() {
  constexpr uint32_t kLongRun = 256;
  if (trusted_ && reaped_ - trusted_from_ >= kLongRun) next_shunning_ = 0;
  trusted_ = probing_ = false;
  shunned_for_ = next_shunning_ = std::clamp(next_shunning_ * 2, kShortestShunning, kLongestShunning);
  shunned_since_ = Clock::now();
  ring_->attended.store(0, std::memory_order_relaxed);
}

bool RingWriter::accepts_after_all(uint32_t length, bool is_short) noexcept {
  if (length > kLongest) return false;
  if (ring_ == nullptr) return ask_for_ring(), false;
  if (!is_short && !trusted_ && !may_probe()) return false;
  reap();
  // Half the ring, so that we do not wait at the target's heels for each line.
  const auto is_half_empty = [&] { return next_ - reaped_ <= CopyRing::kLines / 2; };
  if (!has_room_for(length) && !wait_until(is_half_empty)) {
    distrust();
    take_back();
    return false;
  }
  probing_ = !is_short && !trusted_;
  return ring_ != nullptr;
}

bool RingWriter::offer_copy(mem::Direction direction, uint64_t address, mem::Piece piece, SharedCq* cq) {
  constexpr Duration kBetweenWakes = 200us;
  if (ring_ == nullptr) return ask_for_ring(), false;
  if (!sharer_.offer(target_, ring_->shared_copy, direction, address, piece)) return false;
  name_to_pollers(cq);
  if (sharer_.was_ignored() && ring_->attended.load(std::memory_order_relaxed) == 0 && Clock::now() > next_wake_at_) {
    next_wake_at_ = Clock::now() + kBetweenWakes;
    target_.send({shm::Note::Kind::kStayAwake, index_});
  }
  return true;
}

void RingWriter::schedule() noexcept {
  Shards& shards = target_.own_side().shards;
  const Instant now = Clock::now();
  polls_drive_us_ = waiters_ != 0;
  due_ = now + (polls_drive_us_ ? patience() : kLongestUnpolled);
  due_before_ = next_;
  polls_drive_us_ ? shards.retry_soon(shard_, *this, now + kStandInDelay) : shards.retry_at(shard_, *this, due_);
}

void RingWriter::run() noexcept {
  const bool progressed = reap();
  if (waiters_ != 0) {
    const Instant now = Clock::now();
    if (progressed) due_ = now + patience();
    if (now < due_) return target_.own_side().shards.retry_soon(shard_, *this, now + kStandInDelay);
    distrust();
    take_back();
  }
  if (next_ == reaped_) {
    polls_drive_us_ = false;
    return target_.own_side().shards.remove(shard_, *this);
  }
  polls_drive_us_ ? schedule() : look_after_receives(Clock::now());
}

void RingWriter::look_after_receives(Instant now) {
  Shards& shards = target_.own_side().shards;
  if (now < due_) return shards.retry_at(shard_, *this, due_);
  if (!is_before(reaped_, due_before_)) return schedule();
  trusted_ = false;
  is_polled_ = false;
  if (const RingEntry& oldest = entry_at(*ring_, reaped_); oldest.stamp != stamp_for(oldest.fields, reaped_))
    take_back();
  target_.send({shm::Note::Kind::kServe, index_});
  shards.remove(shard_, *this);
}

// True if more has been served.
bool RingWriter::reap() noexcept {
  if (ring_ == nullptr) return false;
  const uint32_t served = ring_->served.load(std::memory_order_acquire);
  if (served - served_ > next_ - served_) [[unlikely]]
    return give_up(Outcome::kRefused), false;
  served_ = served;
  if (!is_before(reaped_, served)) return false;
  advance_to(served);
  return true;
}

// Entry by entry, since the target may name a position inside one, where we have no record.
void RingWriter::advance_to(uint32_t position) noexcept {
  while (is_before(reaped_, position)) {
    const uint32_t start = reaped_;
    const Entry& record = record_at(start);
    reaped_ += ring_lines_for(record.length);
    if (record.waiter == nullptr) continue;
    RingEntry& entry = entry_at(*ring_, start);
    const bool copied = static_cast<uint32_t>(entry.stamp.load(std::memory_order_relaxed)) == start;
    --waiters_;
    record.waiter->on_copy_ended(copied ? Outcome::kCopied : Outcome::kRefused,
                                 copied ? Status{} : memory_gone(entry.fields.key, entry.fields.address),
                                 data_of(entry, record.length));
  }
}

// False if the target stops making progress first.
template <class Condition>
bool RingWriter::wait_until(Condition condition) {
  for (Instant deadline = Clock::now() + patience(); !condition();) {
    relax_cpu();
    const bool progressed = reap();
    if (condition()) break;
    const Instant now = Clock::now();
    if (!progressed && now > deadline) return false;
    if (progressed) deadline = now + patience();
  }
  return true;
}

void RingWriter::settle_slowly() noexcept {
  reap();
  if (trusted_ || probing_) {
    if (!wait_until([&] { return next_ == reaped_; })) {
      distrust();
    } else if (std::exchange(probing_, false) && ring_ != nullptr) {
      trusted_ = true;
      trusted_from_ = reaped_;
    }
  }
  if (next_ != reaped_) take_back();
}

// After this, no thread of the target makes any copy that we have not seen it make.
void RingWriter::wait_for_server() {
  for (Backoff backoff;; backoff.pause()) {
    const pid_t server = ring_->server;
    reap();
    if (server == 0 || ring_ == nullptr || !target_.alive()) return;
    if (!backoff.has_spun()) continue;
    const ThreadState state = state_of_thread(server > 0 ? server : static_cast<pid_t>(0U - server));
    if (state == ThreadState::kRunning || (server < 0 && state != ThreadState::kGone)) continue;
    // It starts its copy again when it goes on, and finds the ring revoked, unless it has just stored the tail.
    const uint64_t instruction = next_instruction_of(server);
    if (instruction == 0 && !is_off_cpu(server)) continue;
    if (instruction != 0 && instruction == ring_->commit_address && served_when_cut_ != served_ && reaped_ != next_) {
      served_when_cut_ = served_;
      advance_to(reaped_ + ring_lines_for(record_at(reaped_).length));
    }
    reap();
    return;
  }
}

void RingWriter::take_back() noexcept {
  if (ring_ == nullptr) return;
  ring_->missed.store(0, std::memory_order_relaxed);
  ring_->control = CopyRing::kRevoked | reaped_;
  wait_for_server();
  for (bool part_failed = false; ring_ != nullptr && reaped_ != next_;) {
    if (!take_back_first(part_failed)) return give_up(target_.alive() ? Outcome::kRefused : Outcome::kLost);
  }
  if (ring_ != nullptr) ring_->control = CopyRing::kOpen | next_;
}

// The target waits for an entry that is at or past the position in `control` before it frees anything that it names.
bool RingWriter::take_back_first(bool& part_failed) {
  RingEntry& entry = entry_at(*ring_, reaped_);
  const Entry& record = record_at(reaped_);
  const RingFields fields = entry.fields;
  if (entry.stamp != stamp_for(fields, reaped_)) return false;
  const mem::Piece data{data_of(entry, record.length), record.length};
  const auto direction = fields.kind == RingEntry::kRead ? mem::Direction::kFromOwner : mem::Direction::kToOwner;
  const bool copied =
      target_.memory().kernel().copy(direction, fields.address, data, mem::Paging::kPinned) == mem::Copied::kAll;
  if (!copied && !target_.alive()) return false;
  const Status cause = copied ? Status{} : refuse_entry(target_, fields);
  part_failed = part_failed || (!copied && fields.kind == RingEntry::kPartOfSend);
  if (completes_receive(fields)) {
    auto* cq = target_.shared().at<SharedCq>(record.cq.shared);
    auto* wqe = target_.shared().at<RecvWqe>(fields.receive);
    const bool placed = !std::exchange(part_failed, false) && copied;
    if (publish_receive(target_, record.cq, *cq, *wqe, fields.receive, cqe_for(fields, placed)) && ring_->missed != 0 &&
        raise_if_armed(target_, record.cq, *cq, record.solicited))
      signal_cq_event(target_, record.cq, *cq);
  }
  reaped_ += ring_lines_for(record.length);
  ring_->control.store(CopyRing::kRevoked | reaped_, std::memory_order_release);
  if (record.waiter == nullptr) return true;
  --waiters_;
  record.waiter->on_copy_ended(copied ? Outcome::kCopied : Outcome::kRefused, cause, data.data);
  return true;
}

// The ring has been scribbled on, or its process has gone. It is not used again.
void RingWriter::give_up(Outcome outcome) {
  if (outcome == Outcome::kRefused) {
    explain(diag::Origin::nowhere(), target_.garbled("a ring of messages"), "what was in it is lost");
    ring_->control = CopyRing::kOpen | next_;
  }
  ring_ = nullptr;
  trusted_ = probing_ = false;
  for (; is_before(reaped_, next_); reaped_ += ring_lines_for(record_at(reaped_).length)) {
    if (RingWaiter* waiter = record_at(reaped_).waiter)
      waiter->on_copy_ended(outcome, outcome == Outcome::kLost ? Status{} : target_.garbled("a ring of messages"),
                            nullptr);
    if (waiters_ -= record_at(reaped_).waiter != nullptr ? 1 : 0; waiters_ == 0) break;
  }
  reaped_ = next_;
}

void RingWriter::on_target_gone() noexcept {
  reap();
  if (ring_ != nullptr) give_up(Outcome::kLost);
  target_.own_side().shards.remove(shard_, *this);
}

}  // namespace uroce::engine
