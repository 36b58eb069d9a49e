#include "transport/roce/late_writes.h"

#include "inspect/fault/chaos.h"

namespace uroce::roce {

engine::Reply LateWrites::respond(engine::Target target, const engine::Request& request, mem::LocalBytes& data) {
  if (request.opcode != IBV_WR_RDMA_WRITE || qp_.type == IBV_QPT_XRC_RECV ||
      !engine::has_relaxed_ordering(self_, request.rkey)) {
    place();
    return engine::respond(target, request, data);
  }
  if (request.offset == 0)
    holds_this_write_ = held_.empty() && chaos::Choice{chaos::Freedom::kWriteOvertaken, qp_.order, ++writes_}.one_in(2);
  std::optional<engine::LateCopy> late;
  if (holds_this_write_) target.late_copy = &late;
  const engine::Reply reply = engine::respond(target, request, data);
  if (late) {
    std::vector<std::byte>& bytes = held_.emplace_back(Held{*late, std::vector<std::byte>(request.length)}).bytes;
    data.copy_out(bytes.data(), bytes.size());
  } else if (!held_.empty() && !std::exchange(is_overtaken_, true)) {
    chaos::note(chaos::Freedom::kWriteOvertaken, qp_.id, "a WRITE to {:#x} overtook one to {:#x} at QP {:#x}",
                request.address, held_.front().copy.address, qp_.qpn.raw());
  }
  return reply;
}

// Memory that has gone meanwhile takes nothing, as a card's old pages would not show.
void LateWrites::place_held() {
  if (std::exchange(is_overtaken_, false)) chaos::pause();
  for (auto& [copy, bytes] : std::exchange(held_, {})) {
    const mem::Piece piece{bytes.data(), bytes.size()};
    mem::LocalBytes data{&piece};
    static_cast<void>(self_.memory().copy<mem::Direction::kToOwner>(copy.key.region, copy.address, piece.size, data));
  }
}

}  // namespace uroce::roce
