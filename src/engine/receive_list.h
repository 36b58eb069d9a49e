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
  Slot claimer;
  uint16_t qp;  // Its index in the queue's process; 0 if that QP cannot flush the receive.
  uint32_t position;
};

// The claimer writes the outcome here; the CQ only points to it.
struct alignas(kCacheLine) ReceiveEntry {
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
  Pocket& pocket(Segment& segment) const { return *segment.at<Pocket>(static_cast<Offset>(byte_len)); }
  void empty_pocket(Segment& segment) {
#ifdef UROCE_SANITIZE_thread
    (void)claim.load(std::memory_order_acquire);  // The order after the post runs through the sender, unseen.
#endif
    Pocket& full = pocket(segment);
    std::memcpy(pointer_to(full.address), full.bytes(), full.length);
    give_up_pocket(segment);
  }
  // For a completion that will not be polled first: the program may have freed the buffer already.
  void empty_pocket_if_mapped(Segment& segment) {
    if (!is_pocketed()) return;
    const Pocket& full = pocket(segment);
    mem::fault_in({full.address, full.address + full.length}, true) ? empty_pocket(segment) : give_up_pocket(segment);
  }
  void give_up_pocket(Segment& segment) {
    Pocket& used = pocket(segment);
    byte_len = used.length;
    wc_flags &= ~Pocket::kFlag;
    used.full.store(false, std::memory_order_release);
  }
};
static_assert(sizeof(ReceiveEntry) == kCacheLine && std::atomic<Claim>::is_always_lock_free);

constexpr uint64_t list_head(uint32_t position, Offset entry) {
  return uint64_t{position} << 32 | static_cast<uint32_t>(entry);
}

void check_srq_limit(const Node& node, const Inbox& inbox, uint32_t claimed) noexcept;

// The first receive of a list, as one look found it. What is read from it holds only if claim() then succeeds.
class FirstReceive {
 public:
  FirstReceive(const Node& node, const Inbox& inbox)
      : node_(node),
        inbox_(inbox),
        list_(*node.segment().at<ReceiveList>(inbox.list)),
        head_(list_.head.load()),
        entry_(*node.segment().at<ReceiveEntry>(static_cast<Offset>(head_))),
        claim_(entry_.claim.load(std::memory_order_acquire)) {}

  ReceiveEntry& entry() const { return entry_; }
  bool exists() const { return claim_.position == head_ >> 32 && claim_.phase != Claim::Phase::kUnused; }
  bool is_out_of_date() const { return list_.head.load() != head_; }

  // Only if it exists. False if another claimer was first.
  bool claim(Slot claimer, uint16_t qp) noexcept {
    const uint32_t position = claim_.position;
    const bool won = claim_.phase == Claim::Phase::kPosted &&
                     entry_.claim.compare_exchange_strong(claim_, {Claim::Phase::kClaimed, claimer, qp, position});
    // Losers move the head too, in case the winner died before it could.
    const Offset next = entry_.next.load(std::memory_order_relaxed);
    list_.head.compare_exchange_strong(head_, list_head(position + 1, next));
    if (!won) return false;
    __builtin_prefetch(node_.segment().at<ReceiveEntry>(next), 1);
    __builtin_prefetch(node_.segment().at<ReceiveEntry>(entry_.upcoming), 1);
    if (list_.limit.load(std::memory_order_relaxed) != 0) [[unlikely]]
      check_srq_limit(node_, inbox_, position + 1);
    return true;
  }

 private:
  const Node& node_;
  const Inbox& inbox_;
  ReceiveList& list_;
  uint64_t head_;
  ReceiveEntry& entry_;
  Claim claim_;
};

// Null if no receive is posted.
inline ReceiveEntry* claim_receive(const Node& node, const Inbox& inbox, Slot claimer, uint16_t qp) noexcept {
  for (;;) {
    FirstReceive first{node, inbox};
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

inline void complete_receive(const Node& node, const Inbox& inbox, ReceiveEntry& entry,
                             const ReceiveOutcome& outcome) noexcept {
  CqContext& cq = node.segment().cqs[inbox.cq];
  entry.status = outcome.status;
  entry.opcode = outcome.opcode;
  entry.wc_flags = outcome.wc_flags | (outcome.pocket != nullptr ? Pocket::kFlag : 0);
  entry.byte_len =
      outcome.pocket != nullptr ? static_cast<uint32_t>(node.segment().offset_of(outcome.pocket)) : outcome.byte_len;
  entry.immediate = outcome.immediate;
  entry.ends = {outcome.qpn.raw(), outcome.source_qpn.raw(), outcome.source_lid, outcome.service_level};
  entry.srq = inbox.srq;
  if (cq.timestamps) {
    const uint64_t now = device_time();
    entry.timestamp_high = static_cast<uint16_t>(now >> 32);
    entry.timestamp_low = static_cast<uint32_t>(now);
  }
  const bool published = publish(node, cq, static_cast<uint32_t>(node.segment().offset_of(&entry)), outcome.solicited);
  if (!published && outcome.pocket != nullptr) [[unlikely]]
    entry.give_up_pocket(node.segment());
}

}  // namespace uroce::engine
