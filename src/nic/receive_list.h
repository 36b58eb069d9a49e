// The sender's side of a receive queue: claiming an entry and completing it. Takes no lock.
#pragma once

#include <cstring>
#include <span>

#include "nic/completion_ring.h"

namespace uroce::nic {

// Who holds a receive, so that the owner can take it back from the dead.
struct Claim {
  enum class Phase : uint8_t { kUnused, kPosted, kClaimed };
  Phase phase;
  Slot claimer;
  uint16_t qp;  // Its index in the queue's process; 0 if that QP cannot flush the receive.
  uint32_t position;
};

// A short message that travels beside its completion and is put in place at the poll, as on ConnectX. That saves the
// copied tier its system call.
struct Pocket {
  static constexpr uint8_t kFlag = 0x80;  // In wc_flags, while it is full.
  uint64_t address;
  std::array<std::byte, kCacheLine - sizeof(uint64_t)> bytes;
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
  uint32_t immediate;
  uint64_t qpn : 24;
  uint64_t source_qpn : 24;
  uint64_t source_lid : 12;
  uint64_t service_level : 4;
  uint64_t srq : 16;        // Its index; 0 for a QP's own queue.
  uint64_t timestamp : 48;  // The low bits, good for three days. The poller knows the rest.
  ibv_sge first_sge;        // Any others follow it.

  ibv_sge* sges() {
    return reinterpret_cast<ibv_sge*>(reinterpret_cast<std::byte*>(this) + kCacheLine - sizeof(ibv_sge));
  }
  // Where a second SGE would be.
  Pocket& pocket() { return *reinterpret_cast<Pocket*>(this + 1); }

  void empty_pocket() {
    if ((wc_flags & Pocket::kFlag) == 0) return;
    std::memcpy(pointer_to(pocket().address), pocket().bytes.data(), byte_len);
    wc_flags &= ~Pocket::kFlag;
  }
  // For a completion that will not be polled first: the program may have freed the buffer already.
  void empty_pocket_if_mapped() {
    if ((wc_flags & Pocket::kFlag) != 0 && !memory::fault_in({pocket().address, pocket().address + byte_len}, true))
      wc_flags &= ~Pocket::kFlag;
    empty_pocket();
  }
};
static_assert(sizeof(ReceiveEntry) == kCacheLine && std::atomic<Claim>::is_always_lock_free);

constexpr uint64_t list_head(uint32_t position, Offset entry) {
  return uint64_t{position} << 32 | static_cast<uint32_t>(entry);
}

void check_srq_limit(const Node& node, const Inbox& inbox, uint32_t claimed) noexcept;

// Null if no receive is posted.
inline ReceiveEntry* claim_receive(const Node& node, const Inbox& inbox, Slot claimer, uint16_t qp) noexcept {
  Segment& segment = node.segment();
  ReceiveList& list = *segment.at<ReceiveList>(inbox.list);
  for (uint64_t head = list.head.load();;) {
    const auto position = static_cast<uint32_t>(head >> 32);
    auto* entry = segment.at<ReceiveEntry>(static_cast<Offset>(head));
    Claim claim = entry->claim.load(std::memory_order_acquire);
    if (claim.position != position || claim.phase == Claim::Phase::kUnused) {
      if (std::exchange(head, list.head.load()) == head) return nullptr;
      continue;
    }
    const bool won = claim.phase == Claim::Phase::kPosted &&
                     entry->claim.compare_exchange_strong(claim, {Claim::Phase::kClaimed, claimer, qp, position});
    // Losers move the head too, in case the winner died before it could.
    const Offset next = entry->next.load(std::memory_order_relaxed);
    if (list.head.compare_exchange_strong(head, list_head(position + 1, next))) head = list_head(position + 1, next);
    if (!won) continue;
    __builtin_prefetch(segment.at<ReceiveEntry>(next), 1);
    if (list.limit.load(std::memory_order_relaxed) != 0) [[unlikely]]
      check_srq_limit(node, inbox, position + 1);
    return entry;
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
};

inline void complete_receive(const Node& node, const Inbox& inbox, ReceiveEntry& entry,
                             const ReceiveOutcome& outcome) noexcept {
  CqContext& cq = node.segment().cqs[inbox.cq];
  entry.status = outcome.status;
  entry.opcode = outcome.opcode;
  entry.wc_flags = outcome.wc_flags;
  entry.byte_len = outcome.byte_len;
  entry.immediate = outcome.immediate;
  entry.qpn = outcome.qpn.raw();
  entry.source_qpn = outcome.source_qpn.raw();
  entry.source_lid = outcome.source_lid;
  entry.service_level = outcome.service_level;
  entry.srq = inbox.srq;
  if (cq.timestamps) entry.timestamp = device_time();
  publish(node, cq, static_cast<uint32_t>(node.segment().offset_of(&entry)), outcome.solicited);
}

}  // namespace uroce::nic
