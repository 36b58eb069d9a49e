// Turns a send's SGEs into this process's memory, checking each key. Needs a shard lock.
#pragma once

#include "diag/explain.h"
#include "engine/keys.h"
#include "engine/send_queue.h"

namespace uroce::engine {

// With room for a datagram's header in front.
using Pieces = std::array<mem::Piece, kSgeCeiling + 1>;

inline Status gather(const SharedMemory& shared, const QpContext& qp, SendWqe& entry, mem::Piece* pieces) noexcept {
  if (entry.has(IBV_SEND_INLINE)) {
    *pieces = {entry.inline_data(), entry.length};
    return {};
  }
  const bool writing = entry.info().fetches();
  for (const ibv_sge& sge : std::span{entry.sges(), entry.sge_count}) {
    const KeyUse use{sge.lkey,  writing ? uint32_t{IBV_ACCESS_LOCAL_WRITE} : kAccessLocalRead, qp.pd, qp.qpn, sge.addr,
                     sge.length};
    const Mkey* key = look_up(shared, use);
    if (key == nullptr) [[unlikely]]
      return key_refusal(shared, use);
    const uint64_t address = key->address + (sge.addr - key->iova);
    if ((key->access & IBV_ACCESS_ON_DEMAND) != 0 && !mem::fault_in({address, address + sge.length}, writing))
        [[unlikely]]
      return reject(rule::kMemoryGone, "lkey {:#x} is valid, but nothing usable is mapped at {:#x}", sge.lkey,
                    sge.addr);
    *pieces++ = {key->kind == KeyKind::kNullRegion ? nullptr : pointer_to(address), sge.length};
  }
  return {};
}

}  // namespace uroce::engine
