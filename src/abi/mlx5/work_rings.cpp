#include "abi/mlx5/work_rings.h"

#include "abi/ibverbs/watched.h"
#include "abi/mlx5/send_entry.h"

namespace uroce::abi::mlx5 {
namespace {

using Watcher = progress::DoorbellWatcher;

static_assert(offsetof(shm::ReceiveList, send_doorbell) - offsetof(shm::ReceiveList, doorbell) ==
              (MLX5_SND_DBR - MLX5_RCV_DBR) * sizeof(uint32_t));

// The doorbell records tell all, so what a program stores to its UAR is never read.
void* uar_page() {
  alignas(4096) static std::array<std::byte, 4096> page;
  return page.data();
}

template <class Queue, class Post>
ReceiveRing::Post poster_for(Queue& queue, Post post_chain) {
  return [&queue, post_chain](ibv_recv_wr& receive) { return post_from_ring(queue, receive, post_chain); };
}

}  // namespace

QpRings::QpRings(verbs::Qp& qp)
    : qp_(qp),
      blocks_(qp.send_blocks()),
      sends_(blocks_ == 0 ? Mapping{} : Mapping::anonymous(size_t{blocks_} * MLX5_SEND_WQE_BB)),
      records_(own_records_.data()),
      watch_(qp.owner().runtime().doorbells(), *this, Watcher::Kind::kOfWorkQueue) {
  entry_.flags = engine::kFromRing;
  if (qp.receives() == nullptr || qp.receives()->max_wr() == 0) return;
  records_ = &receives_
                  .emplace(*qp.receives(), ReceiveRing::Kind::kCyclic,
                           poster_for(qp, [&qp](ibv_recv_wr*& wr) { return qp.post_receives(wr, true); }))
                  .doorbell();
}

void QpRings::describe(mlx5dv_qp& out) const {
  note_result(reinterpret_cast<std::byte*>(&out), offsetof(mlx5dv_qp, comp_mask));
  out.dbrec = reinterpret_cast<__be32*>(records_);
  out.sq = {sends_.data(), blocks_, MLX5_SEND_WQE_BB};
  out.rq = {nullptr, 0, kSegmentBytes};
  if (receives_) out.rq = {receives_->memory(), receives_->entries(), receives_->stride()};
  out.bf = {uar_page(), 0};
  out.comp_mask = 0;
}

void QpRings::rewind() {
  records_[MLX5_SND_DBR] = taken_ = 0;
  has_failed_ = false;
  routes_.forget();
  if (receives_) receives_->rewind();
}

// Receives come first, since the answer to a send may need one.
bool QpRings::look() {
  const bool has_receives = receives_ && receives_->is_rung();
  if (const Status status = has_receives ? receives_->follow() : Status{}; !status.ok())
    qp_.fail_on_ring(status, "receive");
  return follow_sends() || has_receives;
}

bool QpRings::follow_sends() {
  const uint32_t record = records_[MLX5_SND_DBR].load(std::memory_order_acquire);
  const uint32_t before = taken_;
  if (rung_since(record, taken_) == 0 || has_failed_ || qp_.qp_context().state == IBV_QPS_RESET) return false;
  if (rung_since(record, taken_) > blocks_) {
    has_failed_ = true;
    qp_.fail_on_ring(refuse_doorbell(record, taken_, blocks_), "send");
    return false;
  }
  for (uint32_t blocks = 1; blocks != 0 && rung_since(record, taken_) != 0; taken_ += blocks)
    blocks = take_send(rung_since(record, taken_));
  return taken_ != before;
}

// Gives the number of blocks that it took, which is 0 if it has to wait for room.
uint32_t QpRings::take_send(uint32_t rung) {
  const auto block = [&](uint32_t ahead) {
    return sends_.data() + size_t{(taken_ + ahead) % blocks_} * MLX5_SEND_WQE_BB;
  };
  // The program could change the ring between two looks at it.
  entry_.bytes.assign(block(0), block(0) + MLX5_SEND_WQE_BB);
  const uint32_t bytes = bytes_of_entry(entry_.bytes.data());
  const uint32_t blocks = round_up(bytes, MLX5_SEND_WQE_BB) / MLX5_SEND_WQE_BB;
  for (uint32_t ahead = 1; ahead < blocks; ++ahead)
    entry_.bytes.insert(entry_.bytes.end(), block(ahead), block(ahead) + MLX5_SEND_WQE_BB);
  entry_.bytes.resize(bytes);

  verbs::WorkRequest wr{{.wr_id = static_cast<uint16_t>(taken_)}, &entry_};
  decode_send(qp_, routes_, static_cast<uint16_t>(taken_), wr, entry_);
  if (entry_.fault.ok() && blocks > rung) {
    entry_.fault = {&rule::kRingEntry};
    entry_.fault_reason = fmt::format(
        "segment 0 (control): ds is {}, which makes {} blocks, and the doorbell record counts only {}\n  fix: have it "
        "count blocks of 64 bytes, not WQEs",
        bytes / kSegmentBytes, blocks, rung);
  }
  return qp_.sender().post_entry(wr) ? std::min(blocks, rung) : 0;
}

SrqRing::SrqRing(verbs::Srq& srq)
    : srq_(srq),
      receives_(srq.queue(), ReceiveRing::Kind::kLinked,
                poster_for(srq, [&srq](ibv_recv_wr*& wr) { return srq.post(wr); })),
      watch_(srq.owner().runtime().doorbells(), *this, Watcher::Kind::kOfWorkQueue) {}

void SrqRing::describe(mlx5dv_srq& out) const {
  note_result(reinterpret_cast<std::byte*>(&out), offsetof(mlx5dv_srq, comp_mask));
  out.buf = receives_.memory();
  out.dbrec = reinterpret_cast<__be32*>(&receives_.doorbell());
  out.stride = receives_.stride();
  out.head = receives_.head();
  out.tail = receives_.entries() - 1;
  out.comp_mask &= MLX5DV_SRQ_MASK_SRQN;
  if (out.comp_mask != 0) out.srqn = srq_.number();
}

bool SrqRing::look() {
  if (!receives_.is_rung()) return false;
  const Status cause = receives_.follow();
  if (cause.ok()) return true;
  explain(diag::Origin{"in the ring that was asked for at", asked_from_}, cause,
          "IBV_EVENT_SRQ_ERR: an SRQ has failed on its ring");
  srq_.fail();
  srq_.owner().objects().for_each<verbs::Qp>([&](verbs::Qp& qp) { qp.fail_if_using(srq_, cause); });
  return true;
}

}  // namespace uroce::abi::mlx5
