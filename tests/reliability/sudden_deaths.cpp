// A peer dies at a chosen point in the middle of a request, where random kills seldom strike.
#include <sys/syscall.h>

#include <thread>

#include "reliability/common.h"

namespace uroce::test {
namespace {

constexpr size_t kMessageBytes = 8;

// Its second SEND is trapped at the call that copies, by when it has taken a receive. It dies while the receiver waits
// for it.
void die_holding_a_receive(const Lines& lines) {
  static const Lines* const kToReceiver = &lines;
  const Side side{lines};
  const Buffer source = side.registered(map_pages(kPage));
  ibv_qp* qp = side.connected_qp();
  Request send{IBV_WR_SEND, {source.sge(0, kMessageBytes)}};
  send.post(qp);
  side.expect_completion();
  signal(SIGSYS, [](int) {
    kToReceiver->tell('f');
    std::this_thread::sleep_for(100ms);
    raise(SIGKILL);
  });
  filter_calls({BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_pwrite64, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_TRAP)});
  send.post(qp);
  FAIL() << "nothing was copied";
}

// `act` begins when the first receive has completed and the sender holds the second.
void beside_a_dying_sender(const std::function<void(const Side&, ibv_srq*, ibv_qp*)>& act) {
  if (is_on_wire()) GTEST_SKIP() << "on the wire, a sender never holds a receive";
  run_processes({[&](const Lines& lines) {
                   const Side side{lines};
                   const Buffer inbox = side.buffer(kMessageBytes);
                   ibv_srq* srq = side.new_srq(4);
                   for (const uint64_t id : {1, 2}) receive(srq, {inbox.sge(0, kMessageBytes)}, id);
                   ibv_qp* qp = side.connected_qp({.srq = srq});
                   side.expect_completion(IBV_WC_SUCCESS, 1);
                   side.hear<char>();
                   act(side, srq, qp);
                 },
                 die_holding_a_receive});
}

void expect_empty(const Side& side, ibv_srq* srq) {
  side.await_end();
  side.expect_no_completion();
  ibv_srq_attr attr{};
  MUST(ibv_query_srq(srq, &attr));
  for (uint32_t count = 0; count < attr.max_wr; ++count) EXPECT_EQ(try_receive(srq, {}), 0);
}

TEST(Kills, AReceiveThatTheDeadHeldIsFlushedBeforeTheLastWqeEvent) {
  beside_a_dying_sender([](const Side& side, ibv_srq* srq, ibv_qp* qp) {
    MUST(move_to(qp, IBV_QPS_ERR));
    side.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED);
    ibv_wc wc{};
    ASSERT_EQ(ibv_poll_cq(side.cq, 1, &wc), 1);
    EXPECT_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(wc.wr_id, 2U);
    expect_empty(side, srq);
  });
}

TEST(Kills, AReceiveThatTheDeadHeldIsFreedByReset) {
  beside_a_dying_sender([](const Side& side, ibv_srq* srq, ibv_qp* qp) {
    MUST(move_to(qp, IBV_QPS_RESET));
    expect_empty(side, srq);
  });
}

TEST(Kills, AReceiveThatTheDeadHeldIsFreedWithItsQp) {
  beside_a_dying_sender([](const Side& side, ibv_srq* srq, ibv_qp* qp) {
    MUST(ibv_destroy_qp(qp));
    expect_empty(side, srq);
  });
}

// Each SGE is a copy of its own, so the responder is most likely to die between two of one request.
void expect_timeout_from_a_dying_responder(ibv_wr_opcode opcode) {
  constexpr size_t kPart = size_t{4} << 20;
  constexpr int kParts = 16;
  constexpr QpOptions kOptions{.cap = {1, 1, kParts, 1, 0}};
  run_processes({[&](const Lines& lines) {
                   Side side{lines};
                   const Link link = link_up(side, kOptions, 1, kParts * kPart);
                   Request request{opcode, std::vector(kParts, link.local.sge(0, kPart)), link.remote};
                   request.post(link.qp);
                   link.expect_completion();
                   link.tell('k');
                   ibv_wc_status status = IBV_WC_SUCCESS;
                   eventually([&] {
                     request.post(link.qp);
                     status = link.completion().status;
                     return status != IBV_WC_SUCCESS;
                   });
                   EXPECT_EQ(status, IBV_WC_RETRY_EXC_ERR);
                   link.expect_explained("peer-absent");
                 },
                 [&](const Lines& lines) {
                   Side side{lines};
                   link_up(side, kOptions, 2, kParts * kPart).hear<char>();
                   std::this_thread::sleep_for(2ms);
                   raise(SIGKILL);
                 }});
}

TEST(Kills, AResponderThatDiesDuringACopyIsSilent) {
  if (is_on_wire()) GTEST_SKIP() << "on the wire, a requester never copies the responder's memory";
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE})
    expect_timeout_from_a_dying_responder(opcode);
}

}  // namespace
}  // namespace uroce::test
