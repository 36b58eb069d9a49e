// Turns a send's SGEs into this process's memory, checking each key.
#pragma once

#include "diag/explain.h"
#include "engine/initiator.h"
#include "engine/send_queue.h"

namespace uroce::engine {

// With room for a datagram's header in front.
using Pieces = std::array<mem::Piece, kSgeCeiling + 1>;

// `own` is the initiator in this process of a shard whose lock is held.
inline Status gather(Initiator& own, const QpContext& qp, SendWqe& wqe, mem::Piece* pieces, const OpcodeInfo& info,
                     size_t sge_count) noexcept {
  if (wqe.has(IBV_SEND_INLINE)) {
    *pieces = {wqe.inline_data(), wqe.length};
    return {};
  }
  const bool writing = info.fetches();
  *pieces = {};
  for (const ibv_sge& sge : std::span{wqe.sges(), sge_count}) {
    const KeyUse use{sge.lkey, writing ? qp.right_to_fetch : kAccessLocalRead, qp.pd, qp.id, sge.addr, sge.length};
    const KeyView* key = own.look_up(use);
    if (key == nullptr) [[unlikely]]
      return key_refusal(own.process(), use);
    const uint64_t address = address_at(*key, sge.addr);
    if ((key->access & IBV_ACCESS_ON_DEMAND) != 0) [[unlikely]] {
      if (const Status paged = check_paging(sge.lkey, qp.odp_caps, info.odp_cap()); !paged.ok()) return paged;
      if (!mem::fault_in({address, address + sge.length}, writing))
        return reject(rule::kMemoryGone, "lkey {:#x} is valid, but nothing usable is mapped at {:#x}", sge.lkey,
                      sge.addr);
    }
    *pieces++ = {key->kind == KeyKind::kNullRegion ? nullptr : pointer_to(address), sge.length};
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
