// A process at a breakpoint still answers as a card would, and holds up nothing that it has no part in.
#include "reliability/transfers.h"
#include "support/trials.h"

namespace uroce::test {
namespace {

TEST(Stopped, ATargetAnswersEveryRequest) {
  for (const Memory memory : {Memory::kPartOfAPage, Memory::kPrivate, Memory::kMemfd}) {
    for (const Habit habit : {Habit::kPolls, Habit::kSleeps}) {
      SCOPED_TRACE(testing::PrintToString(std::pair{memory, habit}));
      run_sides({[](Side& side) {
                   const auto target = side.hear<pid_t>();
                   make_transfers(link_over(side), [&](const Link&) { return stop_process(target); });
                 },
                 [&](Side& side) {
                   add_idle_thread();
                   side.tell(getpid());
                   serve_transfers(link_over(side, memory), habit);
                 }});
      if (testing::Test::HasFailure()) return;
    }
  }
}

// The target stops once its own QP is ready, before the initiator has connected.
void expect_answer_at_first_contact(const Transfer& transfer, Memory memory) {
  SCOPED_TRACE(transfer.name() + ", " + testing::PrintToString(memory));
  const bool reads = transfer.opcode == IBV_WR_RDMA_READ;
  run_sides({[&](Side& side) {
               Link link{side, side.new_qp(), side.registered(map_apart(kTransferBytes))};
               link.local.put(0, kInitiatorsBytes);
               link.peer = side.swap(side.address_of(link.qp));
               link.remote = side.hear<Remote>();
               const Undo resume = stop_process(side.hear<pid_t>());
               side.connect(link.qp, link.peer);
               request_for(link, transfer).post(link.qp);
               side.expect_completion();
               expect_holding(link, kInitiatorsBytes, kTargetsBytes,
                              reads || transfer.is_atomic() ? transfer.length : 0);
               resume();
               side.meet();
             },
             [&](Side& side) {
               add_idle_thread();
               const Link link{side, side.new_qp(), side.registered(allocate(memory, kTransferBytes))};
               link.local.put(0, kTargetsBytes);
               side.connect(link.qp, side.swap(side.address_of(link.qp)));
               receive(link.qp, {link.local.sge(0, kTransferBytes)});
               side.tell(link.local.remote()), side.tell(getpid());
               side.meet();
               if (transfer.opcode == IBV_WR_SEND) side.expect_completion();
               expect_holding(link, kTargetsBytes, kInitiatorsBytes, reads ? 0 : transfer.length);
             }});
}

TEST(Stopped, ATargetAnswersAtFirstContact) {
  for (const Memory memory : {Memory::kPrivate, Memory::kMemfd}) {
    for (const Transfer& transfer : kTransfers) {
      if (!testing::Test::HasFailure()) expect_answer_at_first_contact(transfer, memory);
    }
  }
}

TEST(Stopped, ATargetAnswersAProcessThatItHasNeverHeardOf) {
  run_processes({[](const Lines& lines) {
                   const auto target = lines.hear<QpAddress>();
                   const Undo resume = stop_process(lines.hear<pid_t>());
                   const Side side{lines};
                   const Buffer data = side.buffer(100);
                   data.put(0, pattern(1, 100));
                   Request{IBV_WR_SEND, {data.sge(0, 100)}}
                       .to(side.new_ah(target.gid), target.qpn)
                       .post(connected_to_itself(side, {.type = IBV_QPT_UD}));
                   side.expect_completion();
                   resume();
                   side.await_end();
                 },
                 [](const Lines& lines) {
                   const Side side{lines};
                   ibv_qp* qp = connected_to_itself(side, {.type = IBV_QPT_UD});
                   const Buffer inbox = side.buffer(kGrhBytes + 100);
                   receive(qp, {inbox.sge(0, kGrhBytes + 100)});
                   side.tell(side.address_of(qp)), side.tell(getpid());
                   side.expect_completion();
                   EXPECT_EQ(inbox.copy(kGrhBytes, 100), pattern(1, 100));
                 }});
}

TEST(Stopped, ATargetDoesNotKeepItsInitiatorFromLeaving) {
  run_processes({[](const Lines& lines) {
                   limit_time();
                   const Link link = link_over(Side{lines});
                   make_transfers(link);
                   const Undo resume = stop_process(link.hear<pid_t>());
                   for (const Transfer& transfer : kTransfers) request_for(link, transfer).post(link.qp);
                   EXPECT_EQ(ibv_destroy_qp(link.qp), 0);
                   EXPECT_EQ(ibv_dereg_mr(link.local.mr), 0);
                   EXPECT_EQ(ibv_close_device(link.context), 0);
                   resume();
                 },
                 [](const Lines& lines) {
                   const Link link = link_over(Side{lines});
                   serve_transfers(link);
                   link.tell(getpid());
                   link.await_end();
                 }});
}

// Keeps requests of all kinds but SEND going, until it is told to end.
void be_streaming_client(Side& side) {
  const Link link = link_over(side);
  side.tell(getpid());
  while (!side.has_news()) {
    for (const Transfer& transfer : kTransfers) {
      if (transfer.opcode == IBV_WR_SEND) continue;
      request_for(link, transfer).post(link.qp);
      ASSERT_EQ(link.completion().status, IBV_WC_SUCCESS);
    }
  }
  side.meet();
}

// The client is stopped at many moments, most of them in the middle of a copy.
void beside_a_stopped_client(
    const std::function<Undo(const Side&)>& prepare, const SideBody& third = [](Side&) {}) {
  run_sides({[&](Side& side) {
               limit_time();
               add_idle_thread();
               link_over(side);
               const auto client = side.hear<pid_t>();
               for (int round = 0; round < 10; ++round) {
                 const Undo act = prepare(side);
                 std::this_thread::sleep_for(1ms + 100us * round);
                 const Undo resume = stop_process(client);
                 act();
                 resume();
               }
               side.meet();
             },
             be_streaming_client, third});
}

TEST(Stopped, AClientDoesNotHoldUpOtherKeys) {
  beside_a_stopped_client([](const Side& side) -> Undo {
    ibv_mr* region = side.buffer(kLinkBytes).mr;
    ibv_mw* window = MUST(ibv_alloc_mw(side.pd, IBV_MW_TYPE_1));
    return [=, &side] {
      EXPECT_EQ(ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kReadWrite), 0);
      EXPECT_EQ(ibv_dereg_mr(region), 0);
      EXPECT_EQ(ibv_dealloc_mw(window), 0);
      EXPECT_EQ(ibv_dereg_mr(side.buffer(kLinkBytes).mr), 0);
    };
  });
}

TEST(Stopped, AClientDoesNotHoldUpOtherQueuesOrAFork) {
  beside_a_stopped_client([](const Side& side) -> Undo {
    ibv_cq* cq = side.new_cq();
    ibv_srq* srq = side.new_srq(4);
    const std::array qps{connected_to_itself(side), connected_to_itself(side, {.cq = cq, .srq = srq})};
    return [=] {
      for (ibv_qp* qp : qps) {
        EXPECT_EQ(move_to(qp, IBV_QPS_ERR), 0);
        EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
        EXPECT_EQ(ibv_destroy_qp(qp), 0);
      }
      EXPECT_EQ(ibv_destroy_srq(srq), 0);
      EXPECT_EQ(ibv_destroy_cq(cq), 0);
      EXPECT_EQ(in_child([] {}), 0);
    };
  });
}

TEST(Stopped, AClientDoesNotHoldUpAnotherThatComesAndGoes) {
  beside_a_stopped_client(
      [](const Side& side) -> Undo {
        return [&side] {
          const Buffer inbox = side.buffer(kLinkBytes);
          ibv_qp* qp = side.connected_qp({}, 1);
          receive(qp, {});
          side.tell(inbox.remote(), 1);
          side.expect_completion();
          EXPECT_EQ(inbox.word(0), 1U);
          side.meet(1);
          EXPECT_EQ(ibv_dereg_mr(inbox.mr), 0);
          EXPECT_EQ(ibv_destroy_qp(qp), 0);
        };
      },
      [](Side& side) {
        const Buffer old = side.buffer(8);
        for (int round = 0; round < 10; ++round) {
          ibv_qp* qp = side.connected_qp();
          Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {old.sge(0, 8)}, side.hear<Remote>()}.operands(1).post(qp);
          Request{IBV_WR_SEND}.post(qp);
          side.expect_completion(), side.expect_completion();
          side.meet();
        }
      });
}

constexpr ibv_gid kGroup{{0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, 1, 2, 3}};
constexpr int kGroupMessages = 3;

ibv_qp* join_group(const Side& side) {
  ibv_qp* qp = connected_to_itself(side, {.type = IBV_QPT_UD});
  const Buffer inbox = side.buffer(kGrhBytes);
  for (int count = 0; count < kGroupMessages; ++count) receive(qp, {inbox.sge(0, kGrhBytes)});
  MUST(ibv_attach_mcast(qp, &kGroup, 0));
  return qp;
}

void expect_group_messages(const Side& side) {
  for (uint32_t number = 0; number < kGroupMessages; ++number) EXPECT_EQ(side.expect_completion().imm_data, number);
}

// The others open the device while the stranger is stopped.
void expect_multicast_beside_a_stranger(bool is_member) {
  run_processes({[](const Lines& lines) {
                   limit_time();
                   const Undo resume = stop_process(lines.hear<pid_t>(0));
                   const Side side{lines};
                   ibv_qp* member = join_group(side);
                   ibv_qp* sender = connected_to_itself(side, {.type = IBV_QPT_UD, .cq = side.new_cq()});
                   side.meet(1), side.meet(1);
                   for (uint32_t number = 0; number < kGroupMessages; ++number) {
                     Request{IBV_WR_SEND_WITH_IMM}.immediate(number).to(side.new_ah(kGroup), 0xff'ffff).post(sender);
                     EXPECT_EQ(side.completion(sender->send_cq).status, IBV_WC_SUCCESS);
                   }
                   expect_group_messages(side);
                   side.meet(1);
                   EXPECT_EQ(ibv_detach_mcast(member, &kGroup, 0), 0);
                   EXPECT_EQ(ibv_destroy_qp(member), 0);
                   resume();
                   side.meet(0);
                 },
                 [&](const Lines& lines) {
                   const Side side{lines};
                   if (is_member) join_group(side);
                   side.tell(getpid());
                   if (is_member) expect_group_messages(side);
                   side.meet();
                 },
                 [](const Lines& lines) {
                   lines.meet();
                   const Side side{lines};
                   join_group(side);
                   side.meet();
                   expect_group_messages(side);
                   side.meet();
                 }});
}

TEST(Stopped, AStrangerDoesNotHoldUpMulticast) { expect_multicast_beside_a_stranger(false); }
TEST(Stopped, AMemberDoesNotHoldUpMulticastAndMissesNothing) { expect_multicast_beside_a_stranger(true); }

}  // namespace
}  // namespace uroce::test
