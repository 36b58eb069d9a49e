// Turns a send's SGEs into this process's memory, checking each key.
#pragma once

#include "diag/explain.h"
#include "engine/initiator.h"
#include "engine/send_queue.h"

namespace uroce::engine {

// With room for a datagram's header in front.
using Pieces = std::array<mem::Piece, kSgeCeiling + 1>;

// For a key that allows the use.
inline Status find_piece(const KeyView& key, const KeyUse& use, const QpContext& qp, const OpcodeInfo& info,
                         mem::Piece& piece) noexcept {
  const uint64_t address = address_at(key, use.iova);
  if ((key.access & IBV_ACCESS_ON_DEMAND) != 0) [[unlikely]] {
    if (const Status paged = check_paging(use.key, qp.odp_caps, info.odp_cap()); !paged.ok()) return paged;
    if (!mem::fault_in({address, address + use.length}, use.right != kAccessLocalRead))
      return reject(rule::kMemoryGone, "lkey {:#x} is valid, but nothing usable is mapped at {:#x}", use.key, use.iova);
  }
  piece = {key.kind == KeyKind::kNullRegion ? nullptr : pointer_to(address), use.length};
  return {};
}

// The slow way, which also knows indirect keys and inline pieces. Adds to `pieces`.
Status gather_any(const Process& self, const QpContext& qp, SendWqe& wqe, std::span<const ibv_sge> sges, uint32_t right,
                  std::vector<mem::Piece>& pieces) noexcept;
[[gnu::cold, gnu::noinline]] Status gather_again(Initiator& own, const QpContext& qp, SendWqe& wqe,
                                                 mem::Piece* pieces) noexcept;

// `own` is the initiator in this process of a shard whose lock is held. The pieces hold until its next gather.
inline Status gather(Initiator& own, const QpContext& qp, SendWqe& wqe, mem::Piece* pieces, const OpcodeInfo& info,
                     size_t sge_count) noexcept {
  if (wqe.has(IBV_SEND_INLINE)) {
    *pieces = {wqe.inline_data(), wqe.length};
    return {};
  }
  *pieces = {};
  for (mem::Piece* next = pieces; const ibv_sge& sge : std::span{wqe.sges(), sge_count}) {
    const KeyUse use{sge.lkey,  info.fetches() ? qp.right_to_fetch : kAccessLocalRead, qp.pd, qp.id, sge.addr,
                     sge.length};
    const KeyView* key = own.look_up(use);
    if (key == nullptr) [[unlikely]]
      return gather_again(own, qp, wqe, pieces);
    if (const Status status = find_piece(*key, use, qp, info, *next++); !status.ok()) [[unlikely]]
      return status;
  }
  return {};
}

inline Status gather(Initiator& own, const QpContext& qp, SendWqe& wqe, mem::Piece* pieces) noexcept {
  return gather(own, qp, wqe, pieces, wqe.info(), wqe.sge_count);
}

// What was gathered, from the first byte.
inline mem::LocalBytes bytes_of(const SendWqe& wqe, const mem::Piece* pieces) {
  return mem::LocalBytes{pieces,
                         wqe.has(IBV_SEND_INLINE) ? mem::LocalBytes::Kind::kOurs : mem::LocalBytes::Kind::kRegistered};
}

}  // namespace uroce::engine
