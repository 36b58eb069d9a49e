#include "engine/receive_queue.h"

#include <algorithm>

#include "diag/explain.h"

namespace uroce::engine {
namespace {

using Phase = Receive::Phase;

// One spare WQE ends the chain. With a few, the next to be posted was retired long ago and can be prefetched.
constexpr uint32_t kSpare = 6;

Receive* after(const Receive* receive) { return static_cast<Receive*>(receive->next); }

// If the next WQE were the next line, the poller's hardware prefetcher would take it from the responder that is about
// to claim it. So each page's are used in a scattered order. This is its own inverse.
uint32_t scattered(uint32_t index, uint32_t count) {
  return (index | 63) < count ? (index & ~63U) | (index * 31 & 63) : index;
}

}  // namespace

ReceiveQueue::ReceiveQueue(Process& self, shm::Heap& heap, Order order, uint32_t max_wr, uint32_t max_sge)
    : order_(order),
      max_wr_(max_wr),
      max_sge_(max_sge),
      stride_order_(std::bit_width(shm::lines_for(wqe_bytes(max_sge)) - 1)),
      self_(self),
      heap_(heap),
      list_block_(heap.allocate(sizeof(shm::ReceiveList))),
      list_(*list_block_.as<shm::ReceiveList>()),
      blocks_(make_block(max_wr + kSpare)) {
  reset();
}

std::unique_ptr<ReceiveQueue::Block> ReceiveQueue::make_block(uint32_t count) {
  // Raw memory, so that what is never posted is never touched.
  Receives receives{static_cast<Receive*>(::operator new(sizeof(Receive) * count))};
  return std::unique_ptr<Block>{
      new Block{heap_.allocate(uint64_t{count} * kCacheLine << stride_order_), std::move(receives), count}};
}

Receive& ReceiveQueue::make_receive() noexcept {
  Block* block = blocks_.get();
  while (block->made == block->count) block = block->next;
  const uint64_t line = uint64_t{scattered(block->made, block->count)} << stride_order_;
  Receive& receive = *new (block->receives.get() + block->made) Receive{
      {}, Phase::kFree, 0, block->wqes.offset() + line, block->wqes.as<RecvWqe>() + line, this, {}};
  ++block->made;
  ++made_;
  return receive;
}

template <class Callback>
void ReceiveQueue::for_each_receive(Callback visit) {
  for (Block* block = blocks_.get(); block != nullptr; block = block->next) {
    for (Receive& receive : std::span{block->receives.get(), block->made}) visit(receive);
  }
}

Receive* ReceiveQueue::find_posted(Offset wqe) noexcept {
  for (Block* block = blocks_.get(); block != nullptr; block = block->next) {
    const uint32_t place = (static_cast<uint32_t>(wqe) - static_cast<uint32_t>(block->wqes.offset())) >> stride_order_;
    if (place >= block->count) continue;
    const uint32_t index = scattered(place, block->count);
    if (index >= block->made.load(std::memory_order_acquire)) return nullptr;
    Receive* receive = block->receives.get() + index;
    const Phase phase = receive->phase.load(std::memory_order_acquire);
    return receive->offset == wqe && (phase == Phase::kPosted || phase == Phase::kOrphaned) ? receive : nullptr;
  }
  return nullptr;
}

// Positions go on from where they were, so nothing that is left in a WQE can pass for a new post.
void ReceiveQueue::reset() {
  const ScopedLock lock{lock_};
  for (Block* block = blocks_.get(); block != nullptr; block = block->next) block->made = 0;
  made_ = 0;
  first_free_ = last_free_ = &make_receive();
  while (made_ < kSpare) {
    last_free_->next = &make_receive();
    last_free_ = after(last_free_);
  }
  retired_ = next_due_ = first_position_ = position_;
  first_held_ = last_held_ = nullptr;
  orphans_.clear();
  skipped_.clear();
  list_.limit = list_.doorbell = list_.send_doorbell = list_.doorbell_followed = 0;
  list_.posted = position_.load();
  list_.head = list_head(position_, first_free_->offset);
  if (order_ == Order::kSelfPosting) post_own();
}

[[gnu::noinline]] void ReceiveQueue::post_own() noexcept {
  while (outstanding() < max_wr_) static_cast<void>(post({}));
}

Status ReceiveQueue::post(const ibv_recv_wr& wr) noexcept {
  lock_.assert_held();
  const uint32_t taken = outstanding();
  if (taken >= max_wr_) [[unlikely]]
    return reject(rule::kRecvQueueFull,
                  "all {} receives (max_recv_wr, or the SRQ's max_wr) are posted, or completed and not yet polled",
                  max_wr_);
  if (static_cast<uint32_t>(wr.num_sge) > max_sge_) [[unlikely]]
    return reject(rule::kRecvSgeLimit, "wr.num_sge is {}, the queue allows {} (max_recv_sge, or the SRQ's max_sge)",
                  wr.num_sge, max_sge_);
  if (made_ - taken == kSpare) [[unlikely]] {
    // The poller appends at the far end, and earlier posts have named the first few as upcoming.
    Receive* before = after(after(after(first_free_)));
    Receive& fresh = make_receive();
    fresh.next = std::exchange(before->next, &fresh);
  }

  Receive& receive = *std::exchange(first_free_, after(first_free_));
  const uint32_t position = position_.load(std::memory_order_relaxed);
  RecvWqe& wqe = *receive.wqe;
  Checksum checksum{position};
  uint8_t count = 0;
  for (const ibv_sge& sge : std::span{wr.sg_list, static_cast<size_t>(wr.num_sge)}) {
    if (sge.length != 0) add_to(checksum, sges_of(wqe)[count++] = sge);
  }
  const Receive* third = after(after(first_free_));
  receive.wr_id = wr.wr_id;
  receive.position = position;
  receive.sge_count = count;
  receive.phase.store(Phase::kPosted, std::memory_order_release);
  wqe.posted = {wr.wr_id, QpId::kNone, third->offset, count};
  wqe.checksum = checksum.narrow();
  wqe.next.store(first_free_->offset, std::memory_order_relaxed);
  position_.store(position + 1, std::memory_order_relaxed);
  list_.posted.store(position + 1, std::memory_order_relaxed);
  wqe.claim.store({shm::Claim::kPosted, position}, std::memory_order_release);
  __builtin_prefetch(third->wqe, 1);
  __builtin_prefetch(after(third)->wqe, 1);
  return {};
}

void ReceiveQueue::take_back(Receive& receive) {
  receive.phase.store(Phase::kFree, std::memory_order_relaxed);
  std::exchange(last_free_, &receive)->next = &receive;
  retired_.store(retired_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

// Posting uses only the other end of the chain, so the lock is needed only against the pollers of an SRQ's other CQs.
void ReceiveQueue::retire(Receive& receive) noexcept {
  std::unique_lock lock{lock_, std::defer_lock};
  if (order_ != Order::kAsPosted) lock.lock();
  take_back(receive);
  if (order_ == Order::kSelfPosting) [[unlikely]]
    post_own();
}

[[gnu::noinline]] void ReceiveQueue::hold_back(Receive& receive) noexcept {
  const auto is_before = [&](const Receive* other) {
    return static_cast<int32_t>(other->position - receive.position) < 0;
  };
  Receive* before = last_held_ != nullptr && is_before(last_held_) ? last_held_ : nullptr;
  for (Receive* other = before == nullptr ? first_held_ : nullptr; other != nullptr && is_before(other);
       other = after(other))
    before = other;
  receive.next = before != nullptr ? std::exchange(before->next, &receive) : std::exchange(first_held_, &receive);
  if (receive.next == nullptr) last_held_ = &receive;
}

void ReceiveQueue::report_due(const std::function<void(Receive&)>& report) noexcept {
  for (; first_held_ != nullptr; ++next_due_) {
    if (first_held_->position == next_due_) {
      report(*std::exchange(first_held_, after(first_held_)));
    } else if (skipped_.erase(next_due_) == 0) {
      return;
    }
  }
  last_held_ = nullptr;
}

void ReceiveQueue::skip_stuck(const std::function<bool(ProcessId)>& is_stuck,
                              const std::function<void(Receive&)>& report) {
  if (!holds_back()) return;
  const ScopedLock no_posting{lock_};
  for_each_receive([&](Receive& receive) {
    const bool overtaken = static_cast<int32_t>(receive.position - next_due_) >= 0 &&
                           static_cast<int32_t>(receive.position - last_held_->position) < 0;
    if (receive.phase == Phase::kPosted && overtaken && is_stuck(receive.wqe->claim.load().claimer))
      skipped_.insert(receive.position);
  });
  report_due(report);
}

void ReceiveQueue::flush(const InboxView& inbox, QpId qp) noexcept {
  flush_orphans(inbox, qp);  // Passing through the lock also means that we see every post that missed the QP's failure.
  while (const ClaimedReceive receive = claim_receive(self_, inbox, QpId::kNone))
    flush_receive(self_, inbox, receive, qp);
}

std::vector<Receive*> ReceiveQueue::take_orphans(QpId qp) {
  const ScopedLock lock{lock_};
  const auto taken =
      std::partition(orphans_.begin(), orphans_.end(), [&](const Receive* receive) { return receive->cqe.qp != qp; });
  std::vector<Receive*> receives{taken, orphans_.end()};
  orphans_.erase(taken, orphans_.end());
  return receives;
}

void ReceiveQueue::flush_orphans(const InboxView& inbox, QpId qp) noexcept {
  for (Receive* receive : take_orphans(qp)) flush_receive(self_, inbox, {receive->wqe, receive->offset}, qp);
}

void ReceiveQueue::drop_orphans(QpId qp) {
  for (Receive* receive : take_orphans(qp)) retire(*receive);
}

bool ReceiveQueue::resize(uint32_t max_wr) {
  Block* last = blocks_.get();
  uint32_t count = last->count;
  for (; last->more; count += last->count) last = last->more.get();
  if (max_wr + kSpare > count) last->next = (last->more = make_block(max_wr + kSpare - count)).get();
  const ScopedLock lock{lock_};
  if (outstanding() > max_wr) return false;
  max_wr_ = max_wr;
  return true;
}

std::vector<Receive*> ReceiveQueue::claimed_by(const std::function<bool(ProcessId)>& has_died) {
  std::vector<Receive*> found;
  for_each_receive([&](Receive& receive) {
    const ProcessId claimer = receive.phase == Phase::kPosted ? receive.wqe->claim.load().claimer : shm::Claim::kPosted;
    if (claimer != shm::Claim::kPosted && claimer != ProcessId::kNone && has_died(claimer)) found.push_back(&receive);
  });
  return found;
}

void ReceiveQueue::reap(Receive& receive, const std::function<bool(ProcessId)>& has_died,
                        const std::function<bool(QpId)>& can_flush, const std::function<void(Receive&)>& report) {
  const ScopedLock lock{lock_};
  const shm::Claim claim = receive.wqe->claim;
  if (receive.phase != Phase::kPosted || claim.position != receive.position || claim.claimer == shm::Claim::kPosted ||
      !has_died(claim.claimer))
    return;
  uint64_t head = list_head(receive.position, receive.offset);
  list_.head.compare_exchange_strong(head, list_head(receive.position + 1, receive.wqe->next));
  if (const QpId flusher = receive.wqe->posted.claimed_for; can_flush(flusher)) {
    receive.cqe.qp = flusher;
    receive.phase = Phase::kOrphaned;
    orphans_.push_back(&receive);
    return;
  }
  // A datagram arrives whole or not at all, so its receive must serve another.
  if (order_ == Order::kAsPosted && static_cast<int32_t>(receive.position - next_due_) >= 0)
    skipped_.insert(receive.position);
  std::vector<ibv_sge> sges{sges_of(*receive.wqe), sges_of(*receive.wqe) + receive.sge_count};
  const ibv_recv_wr again{receive.wr_id, nullptr, sges.data(), receive.sge_count};
  take_back(receive);
  static_cast<void>(post(again));  // It fitted before.
  if (holds_back()) report_due(report);
}

}  // namespace uroce::engine
