#include "engine/send_queue.h"

#include "diag/trace.h"
#include "engine/failure.h"

namespace uroce::engine {

SendQueue::SendQueue(Process& self, const QpContext& qp, CompletionQueue& cq, const ibv_qp_cap& cap,
                     diag::Counters& counters)
    : depth_(cap.max_send_wr),
      mask_(std::bit_ceil(depth_) - 1),
      lead_(has_many_peers(qp.type) ? sizeof(SendWqe::Datagram) : 0),
      stride_(
          round_up(lead_ + sizeof(SendWqe) + std::max<size_t>(cap.max_send_sge * sizeof(ibv_sge), cap.max_inline_data),
                   kCacheLine)),
      memory_(new Line[uint64_t{mask_ + 1} * stride_ / kCacheLine]),
      first_(reinterpret_cast<std::byte*>(memory_.get()) + lead_),
      self_(self),
      qp_(qp),
      cq_(cq),
      counters_(counters) {}

void SendQueue::widen(size_t bytes, uint32_t ahead) {
  const size_t needed = lead_ + sizeof(SendWqe) + bytes;
  if (needed <= stride_) return;
  const auto stride = static_cast<uint32_t>(round_up(std::max<size_t>(needed, stride_ * 3 / 2), kCacheLine));
  const size_t lines = uint64_t{mask_ + 1} * stride / kCacheLine;
  narrower_.push_back(std::exchange(memory_, decltype(memory_){new Line[lines]}));
  auto* slots = reinterpret_cast<std::byte*>(memory_.get());
  std::memset(slots, 0, lines * kCacheLine);
  for (uint32_t position = finished_; position != posted_ + ahead; ++position)
    copy_to(slots + size_t{position & mask_} * stride, at(position));
  first_ = slots + lead_;
  stride_ = stride;
}

void SendQueue::move_to_front(const SendWqe& entry, uint32_t posted_at) noexcept {
  if (&entry != &front()) copy_to(reinterpret_cast<std::byte*>(&front()) - lead_, entry);
  if (observer_ != nullptr) observer_->on_moved(posted_at, finished_);
}

// Any other cause has been explained, or will be with its event.
void SendQueue::explain_flush() const noexcept {
  if (qp_.state.is_garbage()) explain_failure(self_, qp_, "WR_FLUSH_ERR");
}

void SendQueue::count_not_ready(uint64_t waits) noexcept {
  counters_.add(diag::Counter::kNotReady, waits);
  diag::mark(qp_.id, "RNR wait");
}

void SendQueue::count_resent(uint64_t packets) noexcept {
  counters_.add(diag::Counter::kResent, packets);
  diag::mark(qp_.id, "retry");
}

}  // namespace uroce::engine
