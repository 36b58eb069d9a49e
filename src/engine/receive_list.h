// The sender's side of a receive queue: claiming an entry and completing it. Takes no lock.
#pragma once

#include <cstring>
#include <span>

#include "engine/completion_ring.h"
#include "engine/pockets.h"

namespace uroce::engine {

// Who holds a receive, so that the owner can take it back from the dead.
struct alignas(uint64_t) Claim {
  enum class Phase : uint8_t { kUnused, kPosted, kClaimed };
  Phase phase;
  PeerId claimer;
  uint16_t qp;  // Its index in the queue's process; 0 if that QP cannot flush the receive.
  uint32_t position;
};

// The claimer writes the outcome here; the CQ only points to it.
struct alignas(kCacheLine) RecvWqe {
  std::atomic<Claim> claim;
  uint64_t wr_id;
  std::atomic<Offset> next;
  uint8_t sge_count;
  uint8_t status;
  uint8_t opcode;
  uint8_t wc_flags;
  uint32_t byte_len;
  union {
    Offset upcoming;  // While it is posted: an entry a few places on, for the claimer to prefetch.
    uint32_t immediate;
  };
  // Stored as one word.
  struct Ends {
    uint64_t qpn : 24;
    uint64_t source_qpn : 24;
    uint64_t source_lid : 12;
    uint64_t service_level : 4;
  } ends;
  uint16_t srq;  // Its index; 0 for a QP's own queue.
  // The low 48 bits, good for three days. The poller knows the rest.
  uint16_t timestamp_high;
  uint32_t timestamp_low;
  ibv_sge first_sge;  // Any others follow it.

  ibv_sge* sges() {
    return reinterpret_cast<ibv_sge*>(reinterpret_cast<std::byte*>(this) + kCacheLine - sizeof(ibv_sge));
  }

  bool is_pocketed() const { return (wc_flags & Pocket::kFlag) != 0; }
  Pocket& pocket(SharedMemory& shared) const { return *shared.at<Pocket>(static_cast<Offset>(byte_len)); }
  void empty_pocket(SharedMemory& shared) {
#ifdef UROCE_SANITIZE_thread
    (void)claim.load(std::memory_order_acquire);  // The order after the post runs through the sender, unseen.
#endif
    Pocket& full = pocket(shared);
    std::memcpy(pointer_to(full.address), full.bytes(), full.length);
    give_up_pocket(shared);
  }
  // For a completion that will not be polled first: the program may have freed the buffer already.
  void empty_pocket_if_mapped(SharedMemory& shared) {
    if (!is_pocketed()) return;
    const Pocket& full = pocket(shared);
    mem::fault_in({full.address, full.address + full.length}, true) ? empty_pocket(shared) : give_up_pocket(shared);
  }
  void give_up_pocket(SharedMemory& shared) {
    Pocket& used = pocket(shared);
    byte_len = used.length;
    wc_flags &= ~Pocket::kFlag;
    used.full.store(false, std::memory_order_release);
  }
};
static_assert(sizeof(RecvWqe) == kCacheLine && std::atomic<Claim>::is_always_lock_free);

constexpr uint64_t list_head(uint32_t position, Offset entry) {
  return uint64_t{position} << 32 | static_cast<uint32_t>(entry);
}

void check_srq_limit(const Process& process, const Inbox& inbox, uint32_t claimed) noexcept;

// The first receive of a list, as one look found it. What is read from it holds only if claim() then succeeds.
class FirstReceive {
 public:
  FirstReceive(const Process& process, const Inbox& inbox)
      : process_(process),
        inbox_(inbox),
        list_(*process.shared().at<ReceiveList>(inbox.list)),
        head_(list_.head.load()),
        entry_(*process.shared().at<RecvWqe>(static_cast<Offset>(head_))),
        claim_(entry_.claim.load(std::memory_order_acquire)) {}

  RecvWqe& entry() const { return entry_; }
  bool exists() const { return claim_.position == head_ >> 32 && claim_.phase != Claim::Phase::kUnused; }
  bool is_out_of_date() const { return list_.head.load() != head_; }

  // Only if it exists. False if another claimer was first.
  bool claim(PeerId claimer, uint16_t qp) noexcept {
    const uint32_t position = claim_.position;
    const bool won = claim_.phase == Claim::Phase::kPosted &&
                     entry_.claim.compare_exchange_strong(claim_, {Claim::Phase::kClaimed, claimer, qp, position});
    // Losers move the head too, in case the winner died before it could.
    const Offset next = entry_.next.load(std::memory_order_relaxed);
    list_.head.compare_exchange_strong(head_, list_head(position + 1, next));
    if (!won) return false;
    __builtin_prefetch(process_.shared().at<RecvWqe>(next), 1);
    __builtin_prefetch(process_.shared().at<RecvWqe>(entry_.upcoming), 1);
    if (list_.limit.load(std::memory_order_relaxed) != 0) [[unlikely]]
      check_srq_limit(process_, inbox_, position + 1);
    return true;
  }

 private:
  const Process& process_;
  const Inbox& inbox_;
  ReceiveList& list_;
  uint64_t head_;
  RecvWqe& entry_;
  Claim claim_;
};

// Null if no receive is posted.
inline RecvWqe* claim_receive(const Process& process, const Inbox& inbox, PeerId claimer, uint16_t qp) noexcept {
  for (;;) {
    FirstReceive first{process, inbox};
    if (!first.exists() && !first.is_out_of_date()) return nullptr;
    if (first.exists() && first.claim(claimer, qp)) return &first.entry();
  }
}

struct ReceiveOutcome {
  ibv_wc_status status;
  QueueNumber qpn;
  ibv_wc_opcode opcode = IBV_WC_RECV;
  uint32_t byte_len = 0;
  uint32_t immediate = 0;
  QueueNumber source_qpn{0};
  uint8_t wc_flags = 0;
  uint8_t service_level = 0;
  uint16_t source_lid = 0;
  bool solicited = true;
  const Pocket* pocket = nullptr;
};

inline void complete_receive(const Process& process, const Inbox& inbox, RecvWqe& entry,
                             const ReceiveOutcome& outcome) noexcept {
  CqContext& cq = process.shared().cqs[inbox.cq];
  entry.status = outcome.status;
  entry.opcode = outcome.opcode;
  entry.wc_flags = outcome.wc_flags | (outcome.pocket != nullptr ? Pocket::kFlag : 0);
  entry.byte_len =
      outcome.pocket != nullptr ? static_cast<uint32_t>(process.shared().offset_of(outcome.pocket)) : outcome.byte_len;
  entry.immediate = outcome.immediate;
  entry.ends = {outcome.qpn.raw(), outcome.source_qpn.raw(), outcome.source_lid, outcome.service_level};
  entry.srq = inbox.srq;
  if (cq.timestamps) {
    const uint64_t now = device_time();
    entry.timestamp_high = static_cast<uint16_t>(now >> 32);
    entry.timestamp_low = static_cast<uint32_t>(now);
  }
  const bool published =
      publish(process, cq, static_cast<uint32_t>(process.shared().offset_of(&entry)), outcome.solicited);
  if (!published && outcome.pocket != nullptr) [[unlikely]]
    entry.give_up_pocket(process.shared());
}

}  // namespace uroce::engine
