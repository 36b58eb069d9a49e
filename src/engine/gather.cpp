#include "engine/gather.h"

#include "engine/indirect_keys.h"

namespace uroce::engine {

Status gather_any(const Process& self, const QpContext& qp, SendWqe& wqe, std::span<const ibv_sge> sges, uint32_t right,
                  std::vector<mem::Piece>& pieces) noexcept {
  constexpr size_t kMostPieces = 1 << 22;
  KeyView key{};
  const auto is_direct = [&](const KeyUse& use) {
    return ((key.key == use.key && key.entry->has(key.seal)) || key.read(self, use.key)) && allows(key, use);
  };
  const auto add = [&](const KeyUse& use) {
    if (!is_direct(use)) return key_refusal(self, use);
    if (pieces.size() == kMostPieces)
      return reject(
          rule::kIndirectKey,
          "its local bytes are in more than {} pieces, which is uroce's own ceiling\n  fix: split the request",
          kMostPieces);
    return find_piece(key, use, qp, wqe.info(), pieces.emplace_back());
  };
  for (const ibv_sge& sge : sges) {
    if (sge.lkey == kInlineKey && (wqe.flags & (kFromRing | kRawWqe)) != 0 && wqe.info().carries_data()) {
      pieces.push_back({wqe.inline_data() + sge.addr, sge.length});
      continue;
    }
    const KeyUse use{sge.lkey, right, qp.pd, qp.id, sge.addr, sge.length};
    if (const Status status = is_direct(use) ? add(use) : for_each_part(self, use, use.length, add); !status.ok())
      return status;
  }
  return {};
}

Status gather_again(Initiator& own, const QpContext& qp, SendWqe& wqe, mem::Piece* pieces) noexcept {
  std::vector<mem::Piece>& many = own.many_pieces();
  many.clear();
  const Status status = gather_any(own.process(), qp, wqe, {wqe.sges(), wqe.sge_count},
                                   wqe.info().fetches() ? qp.right_to_fetch : kAccessLocalRead, many);
  pieces[0] = {};
  pieces[1] = mem::link_to(many.data());
  return status;
}

}  // namespace uroce::engine
