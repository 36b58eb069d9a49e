// Memory that a program protects or takes away while it is registered.
#pragma once

#include "reliability/transfers.h"

namespace uroce::test {

inline Upset protect_as(int protection) {
  return [protection](const Link& link) -> Undo {
    const auto bytes = link.local.bytes;
    MUST(mprotect(bytes.data(), bytes.size(), protection));
    return [bytes] { MUST(mprotect(bytes.data(), bytes.size(), PROT_READ | PROT_WRITE)); };
  };
}

enum class Loss : uint8_t { kNone, kUnmapped, kTailUnmapped, kReserved, kTruncated };

// A link whose memory is lost in that way, after one WRITE to or from it has succeeded.
inline Link link_that_loses(const Side& side, Loss loss, bool initiates) {
  const int file = loss == Loss::kTruncated ? new_memfd(kTransferBytes) : -1;
  Link link = link_over(side, map_apart(kTransferBytes, file));
  if (initiates) request_for(link, kTransfers.front()).post(link.qp), link.expect_completion();
  link.meet();
  uint8_t* pages = link.local.bytes.data();
  if (loss == Loss::kUnmapped) MUST(munmap(pages, kTransferBytes));
  if (loss == Loss::kTailUnmapped) MUST(munmap(pages + kTransferBytes / 2, kTransferBytes / 2));
  if (loss == Loss::kTruncated) MUST(ftruncate(file, 0));
  if (loss == Loss::kReserved) {
    EXPECT_EQ(mmap(pages, kTransferBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), pages);
  }
  return link;
}

// A card would use the pinned pages. We may fail the request instead, at the end that lost its memory.
inline void make_transfers_despite(const Side& side, Loss loss) {
  for (const Transfer& transfer : kTransfers) {
    SCOPED_TRACE(transfer.name());
    const Link link = link_that_loses(side, loss, true);
    link.meet();
    request_for(link, transfer).post(link.qp);
    const ibv_wc_status at_target = transfer.opcode == IBV_WR_SEND ? IBV_WC_REM_OP_ERR : IBV_WC_REM_ACCESS_ERR;
    EXPECT_THAT(link.completion().status,
                testing::AnyOf(IBV_WC_SUCCESS, loss == Loss::kNone ? at_target : IBV_WC_LOC_PROT_ERR));
    link.meet();
    EXPECT_EQ(ibv_dereg_mr(link.local.mr), 0);
    EXPECT_EQ(ibv_destroy_qp(link.qp), 0);
  }
}

inline void serve_transfers_despite(const Side& side, Loss loss, Habit habit) {
  for (const Transfer& transfer : kTransfers) {
    const Link link = link_that_loses(side, loss, false);
    Waiter waiter{side, habit};
    if (transfer.opcode == IBV_WR_SEND) receive(link.qp, {link.local.sge(0, kTransferBytes)});
    waiter.meet(), waiter.meet();
    waiter.try_completion();  // A short message may be copied only now.
    EXPECT_EQ(ibv_dereg_mr(link.local.mr), 0);
    EXPECT_EQ(ibv_destroy_qp(link.qp), 0);
  }
}

}  // namespace uroce::test
