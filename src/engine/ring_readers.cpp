#include "engine/ring_readers.h"

#include "diag/explain.h"
#include "engine/completion_queue.h"
#include "shm/restartable_copy.h"

namespace uroce::engine {
namespace {

constexpr std::chrono::nanoseconds kBetweenLooksAtStream{1000};

constexpr bool is_revoked(uint64_t control) { return control >> 32 == CopyRing::kRevoked >> 32; }

std::pair<std::byte*, const std::byte*> ends_of(RingEntry& entry, const RingFields& fields) {
  std::byte* data = data_of(entry, fields.length);
  std::byte* memory = pointer_to(fields.address);
  return fields.kind == RingEntry::kRead ? std::pair{data, memory} : std::pair{memory, data};
}

}  // namespace

void RingReader::open(ProcessId initiator, const shm::Identity& identity, shm::Heap::Block block) {
  const ScopedLock lock{lock_};
  initiators_memory_.emplace(identity.thread, identity.canary, Fd{});
  block_ = std::move(block);
  CopyRing& ring = *block_.as<CopyRing>();
  ring.control = control_ = CopyRing::kOpen | kFirstRingPosition;
  ring.served = position_ = kFirstRingPosition;
  part_failed_ = initiator_died_ = false;
  initiator_ = initiator;
  ring_ = &ring;
}

void RingReader::finish_for(ProcessId dead) {
  {
    const ScopedLock lock{lock_};
    if (initiator_ != dead) return;
    initiator_died_ = true;
    if (CopyRing* ring = ring_) ring->control = static_cast<uint32_t>(ring->control.load());
  }
  serve();
}

void RingReader::close() {
  finish_for(initiator_);
  const ScopedLock lock{lock_};
  ring_ = nullptr;
  initiator_ = ProcessId::kNone;
  block_ = {};
}

void RingReader::set_attended(bool attended) const noexcept {
  CopyRing* ring = ring_;
  if (ring != nullptr && (ring->attended.load(std::memory_order_relaxed) != 0) != attended)
    ring->attended = attended ? 1 : 0;
}

// The initiator has made the copies before that position itself.
void RingReader::follow(uint64_t control) noexcept {
  if (is_before(position(), static_cast<uint32_t>(control))) {
    position_.store(static_cast<uint32_t>(control), std::memory_order_relaxed);
    part_failed_ = false;
  }
}

std::optional<bool> RingReader::force(CopyRing& ring, uint64_t control, RingEntry& entry, const RingFields& fields,
                                      uint32_t end) noexcept {
  ring.server = -this_thread_id();
  std::optional<bool> copied;
  if (ring.control == control) {
    const auto [to, from] = ends_of(entry, fields);
    copied = mem::force_copy(to, from, fields.length) == mem::Copied::kAll;
    if (!*copied) {
      static_cast<void>(refuse_entry(self_, fields));
      entry.stamp = ~entry.stamp;
    }
    ring.served = end;
  }
  ring.server = this_thread_id();
  return copied;
}

std::optional<bool> RingReader::copy(CopyRing& ring, uint64_t control, RingEntry& entry, const RingFields& fields,
                                     uint32_t end) noexcept {
  const auto [to, from] = ends_of(entry, fields);
  const shm::RingCopy outcome = shm::copy_while_open(ring, control, to, from, fields.length, end);
  if (outcome == shm::RingCopy::kFaulted) [[unlikely]]
    return force(ring, control, entry, fields, end);
  return outcome == shm::RingCopy::kMade ? std::optional{true} : std::nullopt;
}

void RingReader::report_garbage(CopyRing& ring) {
  explain(diag::Origin::nowhere(), self_.garbled("a ring of messages"), "what was in it is lost");
  ring.served = position() - 2 * CopyRing::kLines;  // So that the initiator gives it up too.
  ring_ = nullptr;
}

// A receive's CQ is locked from before its copy, so that no later completion of that QP gets in ahead of it.
RingReader::Stop RingReader::serve_entries(CopyRing& ring, uint64_t control, CompletionQueue*& locked) noexcept
    UROCE_LOCK_RULE(no_thread_safety_analysis) {
  const QpContext* qp = nullptr;
  for (uint32_t position = this->position(), last = position + CopyRing::kLines; is_before(position, last);) {
    RingEntry& entry = entry_at(ring, position);
    const uint64_t stamp = entry.stamp.load(std::memory_order_acquire);
    if (static_cast<uint32_t>(stamp) != position) break;
    const RingFields fields = entry.fields;
    const uint32_t end = position + ring_lines_for(fields.length);
    // A line may hold the data of an earlier lap, which can be anything. If it is garbage, the initiator says so.
    if (stamp != stamp_for(fields, position)) [[unlikely]]
      return ring.control != control ? Stop::kRevoked : Stop::kEmpty;
    // The initiator may have taken the entry back, and completed its receive.
    const auto garbled = [&]() UROCE_REQUIRES(lock_) {
      return ring.control != control ? Stop::kRevoked : (report_garbage(ring), Stop::kEmpty);
    };
    for (uint32_t line = position + 1; is_before(line, end); ++line)
      __builtin_prefetch(data_of(entry, 0) + (line - position) * kCacheLine);

    Receive* receive = nullptr;
    if (completes_receive(fields)) {
      if (qp == nullptr || qp->id != fields.qp) qp = qps_.find(fields.qp);
      if (qp == nullptr || qp->recv_cq == nullptr) [[unlikely]]
        return garbled();
      if (qp->recv_cq != locked) {
        if (locked != nullptr) std::exchange(locked, nullptr)->lock().unlock();
        if (!qp->recv_cq->lock().try_lock()) [[unlikely]]
          return qp->recv_cq->lock().is_mine() ? Stop::kCqOurs : Stop::kCqBusy;
        locked = qp->recv_cq;
      }
      locked->take_in_published();
      receive = qp->receives->find_posted(fields.receive);
      // An initiator that died taking the entry back may have completed it.
      if (initiator_died_ && (receive == nullptr || receive->wqe->claim.load().claimer != initiator_)) [[unlikely]] {
        position_.store(position = end, std::memory_order_relaxed);
        continue;
      }
      if (receive == nullptr) [[unlikely]]
        return garbled();
    }
    const std::optional<bool> copied = copy(ring, control, entry, fields, end);
    if (!copied) [[unlikely]]
      return Stop::kRevoked;
    if (!*copied && fields.kind == RingEntry::kPartOfSend) [[unlikely]]
      part_failed_ = true;
    if (receive != nullptr)
      locked->add_receive(*receive, cqe_for(fields, !std::exchange(part_failed_, false) && *copied));
    position_.store(position = end, std::memory_order_release);
    messages_served_ += fields.kind != RingEntry::kPartOfSend ? 1 : 0;
  }
  return Stop::kEmpty;
}

RingReader::Stop RingReader::serve_locked(CopyRing& ring) noexcept UROCE_LOCK_RULE(no_thread_safety_analysis) {
  if (ring.shared_copy.stage.load(std::memory_order_relaxed) == shm::SharedCopy::kOffered) [[unlikely]]
    help_with(ring.shared_copy, *initiators_memory_);
  mem::allow_faults();
  ring.server = this_thread_id();  // A full fence: either we see a revocation, or the initiator sees us.
  Stop stop = Stop::kRevoked;
  for (uint64_t control = ring.control; stop == Stop::kRevoked; control = ring.control) {
    if (is_revoked(control)) {
      ring.missed = 1;
      if (is_revoked(ring.control)) break;
      continue;
    }
    follow(control);
    control_.store(control, std::memory_order_relaxed);
    CompletionQueue* locked = nullptr;
    stop = serve_entries(ring, control, locked);
    if (locked != nullptr) locked->lock().unlock();
  }
  ring.server.store(0, std::memory_order_release);
  if (std::exchange(messages_served_, 0) > 1)
    next_look_at_.store(Clock::now() + kBetweenLooksAtStream, std::memory_order_relaxed);
  return stop;
}

[[gnu::flatten, gnu::noinline]] bool RingReader::serve() noexcept {
  // Holding the ring while waiting for a CQ could keep a signal handler waiting for the thread that it interrupted.
  for (Backoff backoff; !lock_.is_mine(); backoff.pause()) {
    const ScopedLock lock{lock_};
    CopyRing* ring = ring_.load(std::memory_order_relaxed);
    const Stop stop = ring == nullptr ? Stop::kEmpty : serve_locked(*ring);
    if (stop != Stop::kCqBusy) return stop == Stop::kEmpty;
  }
  return false;
}

bool RingReader::wait_for_next_look(bool may_pass) noexcept {
  for (const Instant due = next_look_at_.load(std::memory_order_relaxed); Clock::now() < due;) {
    if (may_pass) return false;
  }
  next_look_at_.store({}, std::memory_order_relaxed);
  return true;
}

bool RingReader::drain(const Scope& scope) noexcept {
  if (looks_idle() ? (lock_.pass(), true) : serve()) return true;
  if (lock_.is_mine()) return false;
  const ScopedLock lock{lock_};
  CopyRing* ring = ring_;
  if (ring == nullptr) return true;
  const uint64_t control = ring->control;
  follow(control);
  for (uint32_t position = this->position(), last = position + CopyRing::kLines; is_before(position, last);) {
    const RingEntry& entry = entry_at(*ring, position);
    const uint64_t stamp = entry.stamp;
    const RingFields fields = entry.fields;
    if (stamp != stamp_for(fields, position)) break;
    if (scope.covers(fields.qp, fields.key, 0)) return false;
    position += ring_lines_for(fields.length);
  }
  return ring->control == control;
}

ProcessId RingReaders::drain(const Scope& scope) noexcept {
  for (uint32_t index = 0, count = count_; index < count; ++index) {
    const ProcessId initiator = readers_[index]->initiator();
    if (initiator != ProcessId::kNone && !readers_[index]->drain(scope)) return initiator;
  }
  return ProcessId::kNone;
}

void RingReaders::finish_for_the_dead(const std::function<bool(ProcessId)>& has_died) {
  for (uint32_t index = 0, count = count_; index < count; ++index) {
    const ProcessId initiator = readers_[index]->initiator();
    if (initiator != ProcessId::kNone && has_died(initiator)) readers_[index]->finish_for(initiator);
  }
}

std::optional<RingReaders::Grant> RingReaders::grant(ProcessId initiator, const shm::Identity& identity) {
  uint32_t index = 0;
  while (index < count_ && readers_[index]->initiator() != ProcessId::kNone) ++index;
  if (index == readers_.size() || !shm::has_restartable_copy()) return std::nullopt;
  shm::Heap::Block block = heap_.allocate(sizeof(CopyRing));
  if (index == count_) {
    readers_[index] = std::make_unique<RingReader>(self_, qps_);
    ++count_;
  }
  const Offset offset = block.offset();
  readers_[index]->open(initiator, identity, std::move(block));
  return Grant{index, offset};
}

void RingReaders::close_those_of(ProcessId initiator) {
  for (uint32_t index = 0; index < count_; ++index) {
    if (readers_[index]->initiator() == initiator) readers_[index]->close();
  }
}

void RingReaders::attend_to(uint32_t index) {
  constexpr std::chrono::microseconds kFirstWait{50};
  if (index >= count_) return;
  if (std::ranges::find(attended_, readers_[index].get()) == attended_.end())
    attended_.push_back(readers_[index].get());
  idle_at_ = Clock::now() + kFirstWait;
}

bool RingReaders::spin(bool give_up) {
  constexpr std::chrono::microseconds kTurn{40};
  constexpr std::chrono::microseconds kLongestIdle{50};
  constexpr int kLooksPerClockReading = 16;
  Instant now = Clock::now();
  for (const Instant end = now + kTurn; !give_up && now < end;) {
    bool served = false;
    for (int looks = 0; looks < kLooksPerClockReading; ++looks) {
      for (RingReader* reader : attended_) {
        reader->set_attended(true);
        if (reader->is_time_to_look(true) && !reader->looks_idle()) served |= reader->serve();
      }
    }
    now = Clock::now();
    if (served) idle_at_ = std::max(idle_at_, now + kLongestIdle);
  }
  if (!give_up && now < idle_at_) return true;
  for (const RingReader* reader : std::exchange(attended_, {})) reader->set_attended(false);
  return false;
}

}  // namespace uroce::engine
