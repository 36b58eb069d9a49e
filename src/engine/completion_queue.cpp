#include "engine/completion_queue.h"

#include "engine/failure.h"
#include "engine/names.h"

namespace uroce::engine {
namespace {

uint32_t order_for(uint32_t capacity) { return std::bit_width(std::max(capacity, 8U) - 1); }

Heap::Block allocate_cells(Engine& engine, uint32_t capacity) {
  return engine.heap().allocate(sizeof(uint64_t) << order_for(capacity));
}

uint64_t full_timestamp(uint64_t low_48_bits) {
  const uint64_t now = device_time();
  return now - (static_cast<int64_t>((now - low_48_bits) << 16) >> 16);
}

void describe(const SendWqe& entry, ibv_wc& wc) {
  wc = {};
  wc.wr_id = entry.wr_id;
  wc.status = static_cast<ibv_wc_status>(entry.status);
  wc.opcode = entry.info().completes_as;
  wc.byte_len = entry.length;
  wc.qp_num = entry.queue->qpn().raw();
  wc.wc_flags = entry.info().immediate ? IBV_WC_WITH_IMM : 0;
}

void describe(const RecvWqe& entry, ibv_wc& wc) {
  wc = {};
  wc.wr_id = entry.wr_id;
  wc.status = static_cast<ibv_wc_status>(entry.status);
  wc.opcode = static_cast<ibv_wc_opcode>(entry.opcode);
  wc.byte_len = entry.byte_len;
  wc.imm_data = entry.immediate;
  wc.qp_num = entry.ends.qpn;
  wc.src_qp = entry.ends.source_qpn;
  wc.slid = entry.ends.source_lid;
  wc.wc_flags = entry.wc_flags;
  wc.sl = entry.ends.service_level;
}

}  // namespace

CompletionQueue::CompletionQueue(Engine& engine, uint32_t capacity, bool timestamps)
    : engine_(engine), shared_(engine.shared()), index_(engine, Subject::kCq), context_(shared_.cqs[index_.get()]) {
  std::construct_at(&context_);
  context_.timestamps = timestamps;
  install(allocate_cells(engine, capacity), capacity);
}

void CompletionQueue::install(Heap::Block cells, uint32_t capacity) {
  cells_ = std::move(cells);
  context_.ring = shared_.offset_of(cells_.get());
  context_.ring_order = order_for(capacity);
  context_.capacity = capacity;
  context_.tail_hint = context_.room_until = 0;
  set_consumed(0);
}

void CompletionQueue::set_consumed(uint64_t position) {
  context_.consumed.store(position, std::memory_order_release);
  next_cell_.store(&ring().cell(position), std::memory_order_relaxed);
  next_lap_.store(ring().lap(position), std::memory_order_relaxed);
}

ReceiveQueue& CompletionQueue::queue_of(const RecvWqe& entry) const {
  return *(entry.srq != 0 ? shared_.srqs[entry.srq].receives
                          : shared_.qps[QueueNumber(entry.ends.qpn).index()].receives)
              .queue;
}

bool CompletionQueue::is_due(uint32_t entry) const {
  return (entry & kSendMark) != 0 || queue_of(receive_entry(entry)).is_due(receive_entry(entry));
}

[[gnu::flatten, gnu::noinline]] int CompletionQueue::take(std::span<ibv_wc> completions, uint64_t* timestamp) noexcept {
  const std::lock_guard lock{lock_};
  const CompletionRing cells = ring();
  const uint64_t first = context_.consumed.load(std::memory_order_relaxed);
  // The entries are in their senders' caches: ask for all of them at once.
  uint64_t last = first;
  for (uint32_t entry = 0; last - first < completions.size() && (entry = cells.entry_at(last)) != 0; ++last) {
    __builtin_prefetch(shared_.at<std::byte>(static_cast<Offset>(entry)));
  }

  if ((cells.entry_at(first) & kSendMark) == 0) {
    for (size_t offset = 0; offset < likely_pocket_.size(); offset += kCacheLine)
      __builtin_prefetch(&likely_pocket_[offset]);
  }
  context_.spinning.store(false, std::memory_order_relaxed);

  uint64_t position = first;
  for (; position < last; ++position) {
    uint32_t entry = cells.entry_at(position);
    if (!is_due(entry) && (entry = bring_forward_first_due(position)) == 0) [[unlikely]]
      break;
    // Before the queue slot is freed: another thread may refill it at once, and that completion needs room.
    context_.consumed.store(position + 1, std::memory_order_release);
    ibv_wc& wc = completions[position - first];
    if ((entry & kSendMark) != 0) {
      const SendWqe& sent = send_entry(entry);
      describe(sent, wc);
      if (timestamp != nullptr) *timestamp = sent.timestamp;
      sent.queue->release_through(sent.position);
    } else {
      RecvWqe& received = receive_entry(entry);
      likely_pocket_ = received.is_pocketed() ? received.pocket(shared_).successor() : std::span<const std::byte>{};
      if (received.is_pocketed()) received.empty_pocket(shared_);
      describe(received, wc);
      if (wc.status != IBV_WC_SUCCESS && QueueNumber{wc.qp_num}.peer_id() == index_.number().peer_id()) [[unlikely]]
        explain_failure(shared_, QueueNumber{wc.qp_num}.index(), name_of(wc.status));
      if (timestamp != nullptr)
        *timestamp = full_timestamp(uint64_t{received.timestamp_high} << 32 | received.timestamp_low);
      queue_of(received).retire(received);
    }
  }
  set_consumed(position);
  return static_cast<int>(position - first);
}

// Producers never touch a cell between its publication and its consumption, so we may rearrange those.
[[gnu::noinline]] uint32_t CompletionQueue::bring_forward_first_due(uint64_t front) {
  const CompletionRing cells = ring();
  uint64_t position = front;
  uint32_t entry = 0;
  do {
    entry = cells.entry_at(++position);
    if (entry == 0) return 0;
  } while (!is_due(entry));
  for (; position > front; --position) cells.overwrite(position, cells.entry_at(position - 1));
  return entry;
}

void CompletionQueue::arm(bool solicited_only) noexcept {
  using enum CqContext::Armed;
  auto unarmed = kNo;
  if (solicited_only) {
    context_.armed.compare_exchange_strong(unarmed, kForSolicited);  // It never narrows an earlier request.
  } else {
    context_.armed = kForAny;
  }
}

uint64_t CompletionQueue::end() const {
  uint64_t position = context_.consumed;
  while (ring().entry_at(position) != 0) ++position;
  return position;
}

bool CompletionQueue::resize(uint32_t capacity) {
  Heap::Block cells = allocate_cells(engine_, capacity);
  bool fits = false;
  engine_.with_peers_paused(kNever, [&] {
    engine_.lock_shards();
    const std::lock_guard lock{lock_};
    const CompletionRing old = ring();
    const uint64_t first = context_.consumed;
    const uint64_t count = end() - first;
    fits = count <= capacity;
    if (fits) {
      const Heap::Block old_cells = std::move(cells_);
      install(std::move(cells), capacity);
      for (uint64_t i = 0; i < count; ++i) ring().overwrite(i, old.entry_at(first + i));
    }
    engine_.unlock_shards();
  });
  return fits;
}

void CompletionQueue::purge(Subject kind, QueueNumber queue) {
  const std::lock_guard lock{lock_};
  const CompletionRing cells = ring();
  uint64_t kept_from = end();
  for (uint64_t position = kept_from; position-- > context_.consumed;) {
    const uint32_t entry = cells.entry_at(position);
    const bool sent = (entry & kSendMark) != 0;
    const bool doomed = kind == Subject::kSrq ? !sent && receive_entry(entry).srq == queue.index()
                                              : (sent ? send_entry(entry).queue->qpn()
                                                      : QueueNumber(receive_entry(entry).ends.qpn)) == queue;
    if (!doomed) {
      cells.overwrite(--kept_from, entry);
    } else if (!sent) {
      receive_entry(entry).empty_pocket_if_mapped(shared_);
      queue_of(receive_entry(entry)).retire(receive_entry(entry));
    }
  }
  set_consumed(kept_from);
}

void CompletionQueue::empty_pockets() {
  const std::lock_guard lock{lock_};
  for (uint64_t position = context_.consumed, last = end(); position < last; ++position) {
    if (const uint32_t entry = ring().entry_at(position); (entry & kSendMark) == 0)
      receive_entry(entry).empty_pocket_if_mapped(shared_);
  }
}

void CompletionQueue::collect_receives(std::unordered_set<const RecvWqe*>& entries) {
  const std::lock_guard lock{lock_};
  for (uint64_t position = context_.consumed, last = end(); position < last; ++position) {
    const uint32_t entry = ring().entry_at(position);
    if ((entry & kSendMark) == 0) entries.insert(&receive_entry(entry));
  }
}

}  // namespace uroce::engine
