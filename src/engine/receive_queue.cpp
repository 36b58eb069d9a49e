#include "engine/receive_queue.h"

#include <mutex>
#include <numeric>

#include "diag/explain.h"

namespace uroce::engine {
namespace {

// One spare entry ends the chain. With a few, the next to be posted was retired long ago and can be prefetched.
constexpr uint32_t kSpareEntries = 4;

}  // namespace

ReceiveQueue::ReceiveQueue(Process& self, Heap& heap, ReceiveList& list, Order order, uint32_t max_wr, uint32_t max_sge)
    : order_(order),
      max_wr_(max_wr),
      max_sge_(max_sge),
      stride_(round_up(sizeof(RecvWqe) + (std::max(max_sge, 1U) - 1) * sizeof(ibv_sge), kCacheLine)),
      self_(self),
      heap_(heap),
      list_(list) {
  list_.queue = this;
  const uint32_t entries = max_wr + kSpareEntries;
  blocks_.push_back({heap_.allocate(uint64_t{entries} * stride_), entries});
  reset();
}

// In a scattered order, which becomes the chain's. If the next entry were the next line, the poller's hardware
// prefetcher would take it from the sender that is about to claim it.
template <class Callback>
void ReceiveQueue::for_each_entry(Callback visit) {
  for (const Block& block : blocks_) {
    uint64_t step = uint64_t{block.entries} * 618 / 1000;
    while (std::gcd(step, block.entries) != 1) ++step;
    for (uint64_t i = 0; i < block.entries; ++i)
      visit(*reinterpret_cast<RecvWqe*>(block.memory.get() + i * step % block.entries * stride_));
  }
}

void ReceiveQueue::reset() {
  const std::lock_guard lock{lock_};
  first_free_ = last_free_ = reinterpret_cast<RecvWqe*>(blocks_.front().memory.get());
  for_each_entry([&](RecvWqe& entry) {
    entry.claim.store({}, std::memory_order_relaxed);
    append_free(entry);
  });
  retired_ = position_ = next_due_ = 0;
  orphans_.clear();
  skipped_.clear();
  list_.limit = list_.posted = 0;
  list_.head = list_head(0, self_.shared().offset_of(first_free_));
}

void ReceiveQueue::append_free(RecvWqe& entry) {
  // When entries retire in turn the link is already right, and not storing it saves taking the line from a sender.
  if (next_of(*last_free_) != &entry)
    last_free_->next.store(self_.shared().offset_of(&entry), std::memory_order_relaxed);
  last_free_ = &entry;
}

Status ReceiveQueue::post(const ibv_recv_wr& wr) noexcept {
  if (outstanding() >= max_wr_) [[unlikely]]
    return reject(rule::kRecvQueueFull, "all {} receives are posted, or completed and not yet polled", max_wr_);
  if (static_cast<uint32_t>(wr.num_sge) > max_sge_) [[unlikely]]
    return reject(rule::kRecvSgeLimit, "wr.num_sge is {}, the queue allows {}", wr.num_sge, max_sge_);

  RecvWqe& entry = *std::exchange(first_free_, next_of(*first_free_));
  entry.wr_id = wr.wr_id;
  uint8_t count = 0;
  for (const ibv_sge& sge : std::span{wr.sg_list, static_cast<size_t>(wr.num_sge)}) {
    if (sge.length != 0) entry.sges()[count++] = sge;
  }
  entry.sge_count = count;
  RecvWqe* third = next_of(*next_of(*first_free_));
  entry.upcoming = self_.shared().offset_of(third);
  list_.posted.store(position_ + 1, std::memory_order_relaxed);
  entry.claim.store({Claim::Phase::kPosted, PeerId::kNone, 0, position_++}, std::memory_order_release);
  __builtin_prefetch(third, 1);
  __builtin_prefetch(next_of(*third), 1);
  return {};
}

void ReceiveQueue::take_back(RecvWqe& entry) {
  append_free(entry);
  retired_.store(retired_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

// Posting uses only the other end of the chain, so the lock is needed only against the pollers of an SRQ's other CQs.
void ReceiveQueue::retire(RecvWqe& entry) noexcept {
  std::unique_lock lock{lock_, std::defer_lock};
  if (order_ == Order::kAsFinished) lock.lock();
  take_back(entry);
  ++next_due_;
}

[[gnu::noinline]] bool ReceiveQueue::skip_to(uint32_t position) noexcept {
  const std::lock_guard lock{lock_};
  while (skipped_.erase(next_due_) != 0) ++next_due_;
  return position == next_due_;
}

void ReceiveQueue::flush(const QpContext& qp) noexcept {
  flush_orphans(qp);  // Passing through the lock also means that we see every post that missed the QP's failure.
  while (RecvWqe* entry = claim_receive(self_, qp.inbox, self_.peer_id(), 0)) {
    complete_receive(self_, qp.inbox, *entry, {IBV_WC_WR_FLUSH_ERR, qp.qpn});
  }
}

std::vector<RecvWqe*> ReceiveQueue::take_orphans(uint16_t qp) {
  const std::lock_guard lock{lock_};
  const auto taken = std::partition(orphans_.begin(), orphans_.end(),
                                    [&](const RecvWqe* entry) { return entry->claim.load().qp != qp; });
  std::vector<RecvWqe*> entries{taken, orphans_.end()};
  orphans_.erase(taken, orphans_.end());
  return entries;
}

void ReceiveQueue::flush_orphans(const QpContext& qp) noexcept {
  for (RecvWqe* entry : take_orphans(qp.qpn.index()))
    complete_receive(self_, qp.inbox, *entry, {IBV_WC_WR_FLUSH_ERR, qp.qpn});
}

void ReceiveQueue::drop_orphans(uint16_t qp) {
  for (RecvWqe* entry : take_orphans(qp)) retire(*entry);
}

bool ReceiveQueue::resize(uint32_t max_wr) {
  uint32_t entries = 0;
  for (const Block& block : blocks_) entries += block.entries;
  if (max_wr + kSpareEntries > entries) add_entries(max_wr + kSpareEntries - entries);
  const std::lock_guard lock{lock_};
  if (outstanding() > max_wr) return false;
  max_wr_ = max_wr;
  return true;
}

void ReceiveQueue::add_entries(uint32_t count) {
  blocks_.push_back({heap_.allocate(uint64_t{count} * stride_), count});
  const std::lock_guard lock{lock_};
  for (uint64_t i = 0; i < count; ++i)
    append_free(*reinterpret_cast<RecvWqe*>(blocks_.back().memory.get() + i * stride_));
}

void ReceiveQueue::reap(PeerId dead, const std::unordered_set<const RecvWqe*>& completed) {
  const std::lock_guard lock{lock_};
  std::unordered_set<const RecvWqe*> settled{orphans_.begin(), orphans_.end()};
  for (const RecvWqe* entry = first_free_; entry != last_free_; entry = next_of(*entry)) settled.insert(entry);
  settled.insert(last_free_);

  std::vector<RecvWqe*> lost;
  for_each_entry([&](RecvWqe& entry) {
    const Claim claim = entry.claim;
    if (claim.phase != Claim::Phase::kClaimed || claim.claimer != dead || settled.contains(&entry) ||
        completed.contains(&entry))
      return;
    uint64_t head = list_head(claim.position, self_.shared().offset_of(&entry));
    list_.head.compare_exchange_strong(head, list_head(claim.position + 1, entry.next));
    (claim.qp != 0 ? orphans_ : lost).push_back(&entry);
  });
  for (RecvWqe* entry : lost) post_again(*entry);
}

// A datagram arrives whole or not at all, so its receive must serve another.
void ReceiveQueue::post_again(RecvWqe& entry) {
  if (order_ == Order::kAsPosted) skipped_.insert(entry.claim.load().position);
  take_back(entry);
  std::vector<ibv_sge> sges{entry.sges(), entry.sges() + entry.sge_count};
  static_cast<void>(post({entry.wr_id, nullptr, sges.data(), entry.sge_count}));  // It fitted before.
}

}  // namespace uroce::engine
