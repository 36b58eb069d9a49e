// A card goes by the pages that it pinned, whatever the program has since done to their mapping.
#include "reliability/protection.h"

#include <sys/syscall.h>

#include "support/trials.h"

namespace uroce::test {
namespace {

class Protection : public testing::TestWithParam<Habit> {
 protected:
  static void run(const Upset& at_initiator, const Upset& at_target) {
    run_sides({[&](Side& side) { add_idle_thread(), make_transfers(link_over(side), at_initiator); },
               [&](Side& side) { add_idle_thread(), serve_transfers(link_over(side), GetParam(), at_target); }});
  }

  // Afterwards, a new connection between the two works.
  static void run(Loss at_initiator, Loss at_target) {
    run_sides({[&](Side& side) {
                 add_idle_thread();
                 make_transfers_despite(side, at_initiator);
                 link_and_work(side);
               },
               [&](Side& side) {
                 add_idle_thread();
                 serve_transfers_despite(side, at_target, GetParam());
                 link_and_work(side);
               }});
  }

  static constexpr std::array kLosses{Loss::kUnmapped, Loss::kTailUnmapped, Loss::kReserved, Loss::kTruncated};
};
INSTANTIATE_TEST_SUITE_P(, Protection, testing::ValuesIn(kHabits), testing::PrintToStringParamName());

TEST_P(Protection, OfTheInitiatorsMemoryStopsNoTransfer) {
  for (const int protection : {PROT_READ, PROT_NONE}) run(protect_as(protection), no_upset);
}

TEST_P(Protection, OfTheTargetsMemoryStopsNoTransfer) {
  for (const int protection : {PROT_READ, PROT_NONE}) run(no_upset, protect_as(protection));
}

TEST_P(Protection, OfOnePageInTheMiddleAtBothEndsStopsNoTransferAndIsKept) {
  const Upset one_page = [](const Link& link) -> Undo {
    uint8_t* page = &link.local.bytes[kTransferBytes / 2 + kPage];
    MUST(mprotect(page, kPage, PROT_NONE));
    return [page] {
      const int file = new_memfd(0);
      EXPECT_EQ(syscall(SYS_write, file, page, 1), -1) << "the page has become readable";
      close(file);
      MUST(mprotect(page, kPage, PROT_READ | PROT_WRITE));
    };
  };
  run(one_page, one_page);
}

TEST_P(Protection, OfBothEndsStopsNoUnreliableMessageInPieces) {
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
    for (const size_t length : {16, 1000}) {
      SCOPED_TRACE(testing::PrintToString(std::pair{type, length}));
      const size_t header = type == IBV_QPT_UD ? kGrhBytes : 0;
      const auto halves = [](const Link& link, size_t size) {
        return std::vector{link.local.sge(0, size / 2), link.local.sge(size / 2, size / 2)};
      };
      run_sides({[&](Side& side) {
                   const Link link = link_over(side, Memory::kPrivate, {.type = type});
                   Request send{IBV_WR_SEND_WITH_IMM, halves(link, length)};
                   if (type == IBV_QPT_UD) send.to(side.new_ah(link.peer.gid), link.peer.qpn);
                   link.local.put(0, pattern(1, length));
                   protect_as(PROT_NONE)(link);
                   link.meet();
                   send.post(link.qp);
                   link.expect_completion();
                 },
                 [&](Side& side) {
                   const Link link = link_over(side, Memory::kPrivate, {.type = type});
                   receive(link.qp, halves(link, header + length));
                   const Undo undo = protect_as(PROT_NONE)(link);
                   Waiter waiter{link, GetParam()};
                   waiter.meet();
                   ASSERT_EQ(waiter.completion().status, IBV_WC_SUCCESS);
                   undo();
                   EXPECT_TRUE(holds(link.local.bytes.subspan(header, length), pattern(1, length)));
                 }});
    }
  }
}

TEST_P(Protection, LosingTheInitiatorsMemoryCrashesNobody) {
  for (const Loss loss : kLosses) run(loss, Loss::kNone);
}

TEST_P(Protection, LosingTheTargetsMemoryCrashesNobody) {
  for (const Loss loss : kLosses) run(Loss::kNone, loss);
}

TEST(ProtectionWithinAProcess, StopsNoTransfer) {
  alone([](Side& side) {
    const Buffer target = side.registered(map_apart(kTransferBytes));
    const Link link{side, connected_to_itself(side), side.registered(map_apart(kTransferBytes)), target.remote()};
    const Link targets_view{side, link.qp, target};
    for (const Transfer& transfer : kTransfers) {
      SCOPED_TRACE(transfer.name());
      link.local.put(0, kInitiatorsBytes), target.put(0, kTargetsBytes);
      const std::array undos{protect_as(PROT_NONE)(link), protect_as(PROT_NONE)(targets_view)};
      if (transfer.opcode == IBV_WR_SEND) receive(link.qp, {target.sge(0, kTransferBytes)});
      request_for(link, transfer).post(link.qp);
      for (int left = transfer.opcode == IBV_WR_SEND ? 2 : 1; left > 0; --left)
        ASSERT_EQ(side.completion().status, IBV_WC_SUCCESS);
      for (const Undo& undo : undos) undo();
      const bool reads = transfer.opcode == IBV_WR_RDMA_READ;
      expect_holding(link, kInitiatorsBytes, kTargetsBytes, reads || transfer.is_atomic() ? transfer.length : 0);
      expect_holding(targets_view, kTargetsBytes, kInitiatorsBytes, reads ? 0 : transfer.length);
    }
  });
}

}  // namespace
}  // namespace uroce::test
