// The ring of a QP's receives, or the linked list of an SRQ's. Needs the control lock.
#pragma once

#include "abi/mlx5/boundary.h"

namespace uroce::abi::mlx5 {

// A doorbell record holds the count of all that was ever written, of which the card reads 16 bits.
inline uint16_t rung_since(uint32_t record, uint32_t taken) { return static_cast<uint16_t>(be32toh(record) - taken); }
[[gnu::cold]] Status refuse_doorbell(uint32_t record, uint32_t taken, uint32_t entries);

class ReceiveRing : Immovable {
 public:
  enum class Kind : uint8_t { kCyclic, kLinked };
  using Post = std::function<Status(ibv_recv_wr&)>;

  ReceiveRing(engine::ReceiveQueue& queue, Kind kind, Post post);

  std::byte* memory() const { return memory_.data(); }
  uint32_t entries() const { return entries_; }
  uint32_t stride() const { return stride_; }
  uint32_t head() const { return next_; }
  // It is in shared memory, so that a sender can tell a receive that we have yet to see from none.
  std::atomic<uint32_t>& doorbell() const { return queue_.list().doorbell; }

  bool is_rung() const { return doorbell().load(std::memory_order_relaxed) != seen_; }
  // Posts what has been rung. After an error it takes nothing more.
  Status follow();
  void rewind();

 private:
  Status take();

  engine::ReceiveQueue& queue_;
  Kind kind_;
  Post post_;
  uint32_t entries_;
  uint32_t stride_;
  Mapping memory_;
  uint32_t taken_;
  uint32_t next_ = taken_ & (entries_ - 1);
  uint32_t seen_ = htobe32(taken_);  // The doorbell, when all that it had rung was taken.
  bool has_failed_ = false;
};

}  // namespace uroce::abi::mlx5
