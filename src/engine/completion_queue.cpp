#include "engine/completion_queue.h"

#include "engine/failure.h"
#include "engine/names.h"
#include "engine/send_queue.h"

namespace uroce::engine {
namespace {

void describe(const SendWqe& wqe, ibv_wc& wc) {
  wc = {};
  wc.wr_id = wqe.wr_id;
  wc.status = static_cast<ibv_wc_status>(wqe.status);
  wc.opcode = (wqe.flags & kRawWqe) != 0 ? kWcRawWqe : wqe.info().completes_as;
  wc.vendor_err = wqe.vendor_error;
  wc.byte_len = wqe.length;
  wc.qp_num = wqe.queue->qp().qpn.raw();
  wc.wc_flags = wqe.info().immediate ? IBV_WC_WITH_IMM : 0;
}

void describe(const Receive& receive, ibv_wc& wc) {
  const shm::ReceiveCqe& cqe = receive.cqe;
  wc = {};
  wc.wr_id = receive.wr_id;
  wc.status = static_cast<ibv_wc_status>(cqe.status);
  wc.opcode = static_cast<ibv_wc_opcode>(cqe.opcode);
  wc.byte_len = cqe.byte_len;
  wc.imm_data = cqe.immediate;
  wc.qp_num = qpn_of(cqe.qp).raw();
  wc.src_qp = cqe.source_qpn;
  wc.slid = cqe.source_lid;
  wc.wc_flags = cqe.wc_flags & ~shm::ReceiveCqe::kSolicited;
  wc.sl = cqe.service_level;
}

// An error counts as solicited.
bool is_solicited(const Cqe& cqe) {
  if (cqe.is_send) return static_cast<const SendWqe&>(cqe).status != IBV_WC_SUCCESS;
  const shm::ReceiveCqe& received = static_cast<const Receive&>(cqe).cqe;
  return received.status != IBV_WC_SUCCESS || (received.wc_flags & shm::ReceiveCqe::kSolicited) != 0;
}

uint64_t mark_of(const Cqe& cqe) { return Checksum{address_of(&cqe)}.add(cqe.position).wide() | 1; }

}  // namespace

CompletionQueue::CompletionQueue(Engine& engine, uint32_t capacity, bool timestamps, CompletionChannel* channel,
                                 EventHandler* handler)
    : engine_(engine),
      block_(engine.heap().allocate(sizeof(SharedCq))),
      shared_(*block_.as<SharedCq>()),
      id_(engine.cqs(), handler),
      address_{block_.offset(), id_.get(), channel != nullptr ? channel->id() : ChannelId::kNone,
               channel != nullptr ? channel->events_offset() : Offset::kNone, timestamps},
      channel_(channel),
      handler_(handler) {
  Cells cells = allocate_cells(capacity);
  cells_.reserve(1);
  if (channel_ != nullptr) channel_->add(*this);
  const ScopedLock lock{lock_};
  install(std::move(cells), capacity);
}

void CompletionQueue::retire() {
  id_.stop_events();
  if (channel_ != nullptr) std::exchange(channel_, nullptr)->remove(*this);
}

CompletionQueue::Cells CompletionQueue::allocate_cells(uint32_t capacity) const {
  const uint32_t order = std::bit_width(std::max(capacity, 8U) - 1);
  return {engine_.heap().allocate(CompletionRing::bytes_for(order)), order};
}

void CompletionQueue::install(Cells cells, uint32_t capacity) {
  ring_ = {cells.block.as<shm::CqCells>(), cells.order};
  capacity_ = capacity;
  consumed_ = 0;
  publish_limit();
  next_cell_ = &ring_.cell(0);
  next_lap_ = ring_.lap(0);
  shared_.cells = uint64_t{cells.order} << 32 | static_cast<uint32_t>(cells.block.offset());
  cells_.push_back(std::move(cells.block));
}

void CompletionQueue::publish_limit() noexcept {
  size_hint_.store(size_, std::memory_order_relaxed);
  ring_->limit.store(consumed_ + capacity_ - std::min(size_, capacity_), std::memory_order_release);
}

bool CompletionQueue::append(Cqe& cqe) noexcept {
  if (size_ >= capacity_) [[unlikely]] {
    report_cq_failure(engine_.self(), address_, shared_, SharedCq::kOverflowed);
    return false;
  }
  cqe.next = nullptr;
  size_++ == 0 ? first_.store(&cqe, std::memory_order_relaxed) : void(last_->next = &cqe);
  last_ = &cqe;
  publish_limit();
  if (capacity_ - size_ < CompletionRing::kRoomPerLook && ring_->room_until.load(std::memory_order_relaxed) != 0)
    ring_->room_until = 0;
  return true;
}

void CompletionQueue::add_send(SendWqe& wqe) noexcept {
  if (address_.timestamps) [[unlikely]]
    wqe.timestamp = device_time();
  const bool failed = wqe.status != IBV_WC_SUCCESS;
  wqe.is_send = true;
  bool raised = false;
  {
    // Arming takes the lock too, so a completion that raises no event is seen by the poll that follows the arming.
    const ScopedLock lock{lock_};
    take_in_published();
    if (shared_.failure.load(std::memory_order_relaxed) != 0) [[unlikely]]
      return engine_.self().signal(address_.id);  // If it is garbage, nobody has said so yet.
    raised = append(wqe) && raise_if_armed(engine_.self(), address_, shared_, failed);
  }
  if (raised) signal_cq_event(engine_.self(), address_, shared_);
}

void CompletionQueue::add_receive(Receive& receive, const shm::ReceiveCqe& cqe) noexcept {
  receive.cqe = cqe;
  ReceiveQueue& queue = *receive.queue;
  const bool held_back_none = !queue.holds_back();
  queue.complete(receive, [this](Receive& due) { lock_.assert_held(), append(due); });
  if (held_back_none && queue.holds_back()) [[unlikely]]
    engine_.handle_events_by(Clock::now() + kPatienceWithProducer, cqe.qp);
}

void CompletionQueue::take_in(Offset wqe) {
  const auto* shared_wqe = engine_.self().shared().at<RecvWqe>(wqe);
  // The post came before the peer's claim. This shows that to ThreadSanitizer, which cannot see the peer.
  if (shared_wqe != nullptr) static_cast<void>(shared_wqe->claim.load(std::memory_order_acquire));
  const shm::ReceiveCqe cqe = shared_wqe != nullptr ? shared_wqe->cqe : shm::ReceiveCqe{};
  ReceiveQueue* queue = nullptr;
  if (shared_wqe != nullptr && shared_wqe->checksum == checksum_of(cqe, wqe)) [[likely]]
    queue = engine_.receive_queue_for(cqe, *this);
  if (Receive* receive = queue != nullptr ? queue->find_posted(wqe) : nullptr) [[likely]]
    return add_receive(*receive, cqe);
  report_cq_failure(engine_.self(), address_, shared_, SharedCq::kGarbled);
}

void CompletionQueue::take_in_cells() noexcept {
  const auto published_at = [&](uint64_t position) UROCE_REQUIRES(lock_) {
    const uint64_t word = ring_.cell(position).load(std::memory_order_acquire);
    return word >> 32 == ring_.lap(position) ? std::optional{static_cast<Offset>(word)} : std::nullopt;
  };
  constexpr uint64_t kLookAhead = 16;
  for (uint64_t end = consumed_;; end = consumed_) {
    // The WQEs are in their responders' caches: ask for several at once.
    for (std::optional<Offset> wqe; end - consumed_ < kLookAhead && (wqe = published_at(end)); ++end)
      __builtin_prefetch(engine_.self().shared().at<RecvWqe>(*wqe));
    const bool is_all = end - consumed_ < kLookAhead;
    while (consumed_ < end) {
      const Offset wqe = published_at(consumed_).value_or(Offset::kNone);
      ring_->consumed.store(++consumed_, std::memory_order_release);
      take_in(wqe);
    }
    if (is_all) break;
  }
  publish_limit();
  next_cell_.store(&ring_.cell(consumed_), std::memory_order_relaxed);
  next_lap_.store(ring_.lap(consumed_), std::memory_order_relaxed);
}

// So that an empty poll stays quick, rings are forgotten now and then. Their initiators name them again.
void CompletionQueue::serve_watched(uint64_t watched, size_t wanted) noexcept {
  constexpr uint32_t kPollsBetweenForgetting = 256;
  engine_.rings().serve(watched, size_hint_.load(std::memory_order_relaxed) >= wanted);
  const uint64_t but_the_first = watched & (watched - 1);
  if ((but_the_first & (but_the_first - 1)) == 0) return;
  const uint32_t polls = polls_of_many_rings_.load(std::memory_order_relaxed) + 1;
  polls_of_many_rings_.store(polls, std::memory_order_relaxed);
  if (polls % kPollsBetweenForgetting != 0) return;
  if (const uint64_t unfinished = engine_.rings().serve(shared_.watched_rings.exchange(0)))
    shared_.watched_rings |= unfinished;
}

[[gnu::flatten, gnu::noinline]] int CompletionQueue::take(std::span<ibv_wc> completions, CqeDetail* detail) noexcept {
  const ScopedLock lock{lock_};
  take_in_published();
  size_t count = 0;
  for (; count < completions.size() && size_ != 0; ++count) {
    Cqe& cqe = *first_.load(std::memory_order_relaxed);
    first_.store(cqe.next, std::memory_order_relaxed);
    --size_;
    publish_limit();  // Before the WQE is freed: another thread may post it again at once, and that needs room.
    ibv_wc& wc = completions[count];
    if (cqe.is_send) {
      const auto& wqe = static_cast<SendWqe&>(cqe);
      describe(wqe, wc);
      if (detail != nullptr) {
        const auto index = (wqe.flags & kFromRing) != 0 ? static_cast<uint32_t>(wqe.wr_id) : wqe.position;
        *detail = {wqe.timestamp, index, wqe.opcode, is_solicited(wqe)};
      }
      wqe.queue->release_through(wqe.position);
      continue;
    }
    auto& receive = static_cast<Receive&>(cqe);
    describe(receive, wc);
    if (wc.status != IBV_WC_SUCCESS && receive.cqe.xrc_srq == 0) [[unlikely]]
      explain_failure(engine_.self(), *engine_.qps().find(receive.cqe.qp), name_of(wc.status));
    if (detail != nullptr)
      *detail = {receive.cqe.timestamp, receive.queue->index_of(receive), 0, is_solicited(receive)};
    receive.queue->retire(receive);
  }
  return static_cast<int>(count);
}

uint64_t CompletionQueue::mark_newest(bool solicited_only) noexcept {
  const ScopedLock lock{lock_};
  take_in_published();
  const Cqe* newest = solicited_only || size_ == 0 ? nullptr : last_;
  for (const Cqe* cqe = solicited_only ? first_.load() : nullptr; cqe != nullptr; cqe = cqe->next)
    newest = is_solicited(*cqe) ? cqe : newest;
  return newest != nullptr ? mark_of(*newest) : 0;
}

bool CompletionQueue::holds(uint64_t mark) noexcept {
  const ScopedLock lock{lock_};
  const Cqe* cqe = first_;
  while (cqe != nullptr && mark_of(*cqe) != mark) cqe = cqe->next;
  return cqe != nullptr;
}

void CompletionQueue::arm(bool solicited_only) noexcept {
  if (address_.channel == ChannelId::kNone) return;
  const ScopedLock lock{lock_};
  change_arming(shared_, [&](shm::Arming& arming) {
    // It never narrows an earlier request.
    arming.armed =
        solicited_only && arming.armed != shm::Arming::kForAny ? shm::Arming::kForSolicited : shm::Arming::kForAny;
    return true;
  });
  fence_if_weakly_ordered();  // Either a producer sees the arming, or the next poll sees its completion.
}

void CompletionQueue::take_event(bool others_wait) noexcept {
  ++events_taken_;
  if (others_wait && unsignalled(shared_.arming) != 0)
    engine_.handle_events_by(Clock::now() + kPatienceWithProducer, address_.id);
}

void CompletionQueue::raise_event() noexcept {
  if (channel_ != nullptr && raise_cq_event(engine_.self(), address_, shared_))
    signal_cq_event(engine_.self(), address_, shared_);
}

void CompletionQueue::look_after_events(bool producer_died) {
  constexpr uint32_t kMostAtOnce = 1 << 13;  // Whatever a peer has written there.
  if (channel_ == nullptr) return;
  uint32_t owed = 0;
  uint32_t overdue = 0;
  shm::Arming after{};
  const Instant now = Clock::now();
  change_arming(shared_, [&](shm::Arming& arming) {
    const bool gave_up = unsignalled_since_ && unsignalled_since_->first == arming.signalled &&
                         now >= unsignalled_since_->second + kPatienceWithProducer;
    owed = std::min<uint32_t>(arming.owed, unsignalled(arming));
    overdue = producer_died || gave_up ? unsignalled(arming) - owed : 0;
    arming.signalled += owed + overdue;
    arming.owed = 0;
    arming.is_watched = unsignalled(arming) != 0 ? 1 : 0;
    after = arming;
    return true;
  });
  for (; owed > 0; --owed) channel_->counter().add();
  if (overdue != 0) channel_->stand_in(*this, std::min(overdue, kMostAtOnce));
  if (unsignalled(after) == 0) return unsignalled_since_.reset();
  if (!unsignalled_since_ || unsignalled_since_->first != after.signalled)
    unsignalled_since_ = {static_cast<uint32_t>(after.signalled), now};
  engine_.remind(address_.id, unsignalled_since_->second + kPatienceWithProducer);
}

bool CompletionQueue::resize(uint32_t capacity) {
  Cells cells = allocate_cells(capacity);
  cells_.reserve(cells_.size() + 1);
  serve_rings();
  const ScopedLock lock{lock_};
  take_in_published();
  if (size_ > capacity) return false;

  // Producers go to the new cells from now on. One that is already at the old ones finds them closed, or is first.
  const CompletionRing old = ring_;
  uint64_t position = consumed_;
  install(std::move(cells), capacity);
  old->limit = UINT64_MAX;
  for (uint64_t found = 0;; ++position) {
    std::atomic<uint64_t>& cell = old.cell(position);
    for (found = cell; found >> 32 != old.lap(position);) {
      if (cell.compare_exchange_strong(found, old.word(position, shm::CqCells::kReplaced))) return true;
    }
    take_in(static_cast<Offset>(found));
    old->consumed = position + 1;
  }
}

void CompletionQueue::purge_if(const std::function<bool(const Cqe&)>& is_doomed) {
  const ScopedLock lock{lock_};
  take_in_published();
  size_ = 0;
  for (Cqe* next = first_.exchange(nullptr); next != nullptr;) {
    Cqe& cqe = *std::exchange(next, next->next);
    if (!is_doomed(cqe)) {
      append(cqe);
    } else if (!cqe.is_send) {
      static_cast<Receive&>(cqe).queue->retire(static_cast<Receive&>(cqe));
    }
  }
  publish_limit();
}

void CompletionQueue::purge(QpId qp) {
  purge_if([qp](const Cqe& cqe) {
    if (cqe.is_send) return static_cast<const SendWqe&>(cqe).queue->qp().id == qp;
    const shm::ReceiveCqe& received = static_cast<const Receive&>(cqe).cqe;
    return received.qp == qp && received.xrc_srq == 0;
  });
}

void CompletionQueue::purge(const ReceiveQueue& srq) {
  purge_if([&](const Cqe& cqe) { return !cqe.is_send && static_cast<const Receive&>(cqe).queue == &srq; });
}

void CompletionQueue::with_receives(const std::function<void(const std::function<void(Receive&)>&)>& work) {
  bool reported = false;
  {
    const ScopedLock lock{lock_};
    take_in_published();
    work([&](Receive& receive) UROCE_LOCK_RULE(no_thread_safety_analysis) { reported |= append(receive); });
  }
  if (reported) raise_event();
}

}  // namespace uroce::engine
