#include "abi/mlx5/receive_ring.h"

#include "abi/mlx5/send_entry.h"

namespace uroce::abi::mlx5 {

Status refuse_doorbell(uint32_t record, uint32_t taken, uint32_t entries) {
  return reject(rule::kRingEntry,
                "the doorbell record holds {}, which is {} past what was taken, and the ring has {}\n  fix: store the "
                "count of all that was written since the queue was reset, in network order",
                be32toh(record), rung_since(record, taken), entries);
}

// A list always keeps one entry at its tail. What calls have posted so far would have used the first entries.
ReceiveRing::ReceiveRing(engine::ReceiveQueue& queue, Kind kind, Post post)
    : queue_(queue),
      kind_(kind),
      post_(std::move(post)),
      entries_(std::bit_ceil(queue.max_wr() + (kind == Kind::kLinked ? 1 : 0))),
      stride_(std::bit_ceil(std::max(queue.max_sge(), 1U) + (kind == Kind::kLinked ? 1 : 0)) * kSegmentBytes),
      memory_(Mapping::anonymous(size_t{entries_} * stride_)),
      taken_(queue.posted_since_reset()) {
  queue.list().doorbell_followed = doorbell() = seen_;
  for (uint32_t index = 0; index + 1 < entries_ && kind == Kind::kLinked; ++index)
    reinterpret_cast<mlx5_wqe_srq_next_seg*>(memory() + size_t{index} * stride_)->next_wqe_index = htobe16(index + 1);
}

void ReceiveRing::rewind() {
  taken_ = next_ = seen_ = 0;
  has_failed_ = false;
}

Status ReceiveRing::follow() {
  const uint32_t record = doorbell().load(std::memory_order_acquire);
  Status status =
      !has_failed_ && rung_since(record, taken_) > entries_ ? refuse_doorbell(record, taken_, entries_) : Status{};
  const auto is_behind = [&] { return status.ok() && !has_failed_ && rung_since(record, taken_) != 0; };
  while (is_behind() && queue_.outstanding() < queue_.max_wr()) status = take();
  has_failed_ = has_failed_ || !status.ok();
  if (!is_behind()) seen_ = record;
  queue_.list().doorbell_followed = record;
  return status;
}

Status ReceiveRing::take() {
  const std::byte* segment = memory() + size_t{next_} * stride_;
  uint32_t following = (next_ + 1) & (entries_ - 1);
  if (kind_ == Kind::kLinked) {
    mlx5_wqe_srq_next_seg link{};
    std::memcpy(&link, std::exchange(segment, segment + sizeof link), sizeof link);
    following = be16toh(link.next_wqe_index);
    if (following >= entries_)
      return reject(rule::kRingEntry, "entry {}, segment 0 (link): next_wqe_index is {}, and the list has {} entries",
                    next_, following, entries_);
    queue_.take_ids_for_indexes();
  }
  std::array<ibv_sge, kSgeCeiling> sges;
  ibv_recv_wr receive{.wr_id = kind_ == Kind::kLinked ? next_ : static_cast<uint16_t>(taken_), .sg_list = sges.data()};
  for (mlx5_wqe_data_seg data{}; static_cast<uint32_t>(receive.num_sge) < queue_.max_sge(); segment += sizeof data) {
    std::memcpy(&data, segment, sizeof data);
    if (be32toh(data.lkey) == MLX5_INVALID_LKEY) break;
    const uint32_t length = be32toh(data.byte_count) % kBytesForZero;
    sges.at(receive.num_sge++) = {be64toh(data.addr), length == 0 ? kBytesForZero : length, be32toh(data.lkey)};
  }
  next_ = following;
  ++taken_;
  return post_(receive);
}

}  // namespace uroce::abi::mlx5
