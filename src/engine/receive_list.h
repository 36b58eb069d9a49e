// The responder's side of a receive queue: claiming a WQE, reading it and completing it. Takes no lock.
#pragma once

#include <span>

#include "engine/completion_ring.h"
#include "engine/qp_context.h"
#include "profile/profile.h"

namespace uroce::engine {

constexpr uint64_t list_head(uint32_t position, Offset entry) {
  return uint64_t{position} << 32 | static_cast<uint32_t>(entry);
}

inline ibv_sge* sges_of(RecvWqe& wqe) {
  return reinterpret_cast<ibv_sge*>(reinterpret_cast<std::byte*>(&wqe) + offsetof(RecvWqe, first_sge));
}
constexpr uint64_t wqe_bytes(uint64_t sges) {
  return offsetof(RecvWqe, first_sge) + std::max<uint64_t>(sges, 1) * sizeof(ibv_sge);
}

inline void add_to(Checksum& checksum, const ibv_sge& sge) {
  checksum.add(sge.addr).add(uint64_t{sge.lkey} << 32 | sge.length);
}
inline uint32_t checksum_of(const shm::ReceiveCqe& cqe, Offset wqe) {
  return Checksum{static_cast<uint32_t>(wqe)}.add_all(cqe).narrow();
}

struct ClaimedReceive {
  RecvWqe* wqe = nullptr;
  Offset offset{};
  uint32_t position = 0;
  explicit operator bool() const { return wqe != nullptr; }
};

void check_srq_limit(const Process& process, const InboxView& inbox, uint32_t claimed) noexcept;

// Empty if no receive is posted.
inline ClaimedReceive claim_receive(const Process& process, const InboxView& inbox, QpId qp) noexcept {
  shm::ReceiveList& list = *inbox.receives;
  for (uint64_t head = list.head.load();;) {
    const ClaimedReceive first{process.shared().at<RecvWqe>(static_cast<Offset>(head)), static_cast<Offset>(head),
                               static_cast<uint32_t>(head >> 32)};
    if (!first) [[unlikely]]
      return {};
    shm::Claim claim = first.wqe->claim.load(std::memory_order_acquire);
    if (claim.position != first.position || claim.claimer == ProcessId::kNone) [[unlikely]] {
      if (const uint64_t before = std::exchange(head, list.head.load()); before == head) return {};
      continue;
    }
    const Offset next = first.wqe->next.load(std::memory_order_relaxed);
    const bool won = claim.claimer == shm::Claim::kPosted &&
                     first.wqe->claim.compare_exchange_strong(claim, {process.own_side().id, first.position});
    // Losers move the head too, in case the winner died before it could.
    if (list.head.compare_exchange_strong(head, list_head(first.position + 1, next)))
      head = list_head(first.position + 1, next);
    if (!won) [[unlikely]]
      continue;
    first.wqe->posted.claimed_for = qp;
    // Where a WQE lies in another chunk these miss, and do no harm.
    for (const Offset ahead : {next, first.wqe->posted.upcoming}) {
      const int64_t lines = int64_t{static_cast<uint32_t>(ahead)} - static_cast<uint32_t>(first.offset);
      __builtin_prefetch(pointer_to(address_of(first.wqe) + lines * kCacheLine), 1);
    }
    if (list.limit.load(std::memory_order_relaxed) != 0) [[unlikely]]
      check_srq_limit(process, inbox, first.position + 1);
    return first;
  }
}

// A private copy of a claimed receive's SGEs.
class ReceiveSges {
 public:
  // False if the WQE has been scribbled on.
  bool read(const Process& process, const ClaimedReceive& receive) noexcept {
    count_ = receive.wqe->posted.sge_count;
    if (count_ > 1 && (count_ > kSgeCeiling ||
                       process.shared().at<RecvWqe>(receive.offset, wqe_bytes(count_)) == nullptr)) [[unlikely]]
      return false;
    Checksum checksum{receive.position};
    for (uint32_t index = 0; index < count_; ++index) {
      sges_[index] = sges_of(*receive.wqe)[index];
      add_to(checksum, sges_[index]);
      room_ += sges_[index].length;
    }
    return checksum.narrow() == receive.wqe->checksum;
  }
  std::span<const ibv_sge> get() const { return {sges_.data(), count_}; }
  uint64_t room() const { return room_; }

 private:
  std::array<ibv_sge, kSgeCeiling> sges_;
  uint32_t count_ = 0;
  uint64_t room_ = 0;
};

// The caller raises the event. False if the CQ has failed.
inline bool publish_receive(const Process& process, const CqAddress& address, SharedCq& cq, RecvWqe& wqe, Offset offset,
                            shm::ReceiveCqe cqe) noexcept {
  if (address.timestamps) [[unlikely]]
    cqe.timestamp = device_time();
  wqe.cqe = cqe;
  wqe.checksum = checksum_of(cqe, offset);
  return publish(process, address, cq, offset);
}

// Completes it in error, event and all.
void flush_receive(Process& process, const InboxView& inbox, const ClaimedReceive& receive, QpId qp,
                   uint8_t status = IBV_WC_WR_FLUSH_ERR) noexcept;

}  // namespace uroce::engine
