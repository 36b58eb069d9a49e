// What --strict finds, and what it leaves alone.
#include <sys/mman.h>
#include <sys/wait.h>

#include "support/trials.h"

namespace uroce::test {
namespace {

void strictly(const SideBody& body, const char* profile = "generic") {
  run_configured({{"UROCE_STRICT", "1"}, {"UROCE_PROFILE", profile}}, {body});
}

void expect_silence() { EXPECT_EQ(explanations(), ""); }

TEST(Strict, CorrectTrafficIsLeftAlone) {
  strictly([](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    const Buffer buffer = side.buffer(kLinkBytes);
    for (uint64_t round = 0; round < 100; ++round) {
      buffer.put(0, pattern(round, 1000));
      receive(qp, {buffer.sge(kPage, 1000)}, round);
      Request{IBV_WR_SEND, {buffer.sge(0, 1000)}}.post(qp);
      side.expect_completion();
      side.expect_completion();
      ASSERT_EQ(buffer.copy(kPage, 1000), pattern(round, 1000));
    }
    Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, 8)}, buffer.remote() + 64}
        .flags(IBV_SEND_INLINE | IBV_SEND_SIGNALED)
        .post(qp);
    ++buffer.bytes[0];
    side.expect_completion();
    receive(qp, {buffer.sge(0, 8)});
    MUST(ibv_destroy_qp(qp));
    MUST(ibv_dereg_mr(buffer.mr));
    MUST(ibv_destroy_cq(side.cq));
    MUST(ibv_dealloc_pd(side.pd));
    MUST(ibv_close_device(side.context));
    expect_silence();
  });
}

TEST(Strict, ASendBufferChangesBeforeItsCompletionIsPolled) {
  strictly([](Side& side) {
    const Buffer buffer = side.buffer(kPage);
    Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, 64)}, buffer.remote() + 64}.id(3).post(connected_to_itself(side));
    std::this_thread::sleep_for(kQuietTime);
    ++buffer.bytes[63];
    side.expect_completion();
    expect_said("send-buffer-changed", {"request 3", "posted at"});
  });
}

TEST(Strict, ReceivesOverlapAlsoAcrossQueues) {
  strictly([](Side& side) {
    const Buffer buffer = side.buffer(kPage);
    ibv_qp* qp = connected_to_itself(side);
    receive(qp, {buffer.sge(0, 40), buffer.sge(100, 100)}, 1);
    receive(qp, {buffer.sge(0, 40), buffer.sge(200, 100)}, 2);
    expect_silence();
    receive(side.new_srq(4), {buffer.sge(299, 50)}, 3);
    expect_said("receives-overlap", {"receive 3", "its 50 bytes", "of receive 2"});
  });
}

TEST(Strict, MemoryGoesWhileARequestUsesIt) {
  strictly([](Side& side) {
    const Buffer buffer = side.buffer(kPage);
    receive(connected_to_itself(side), {buffer.sge(0, 64)}, 4);
    MUST(ibv_dereg_mr(buffer.mr));
    expect_said("memory-in-use", {"deregistered", "receive 4"});
  });
  strictly([](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    const Buffer gone = side.registered(map_pages(kPage));
    munmap(gone.bytes.data(), kPage);
    Request{IBV_WR_SEND, {gone.sge(0, 64)}}.post(qp);
    side.expect_completion(IBV_WC_LOC_PROT_ERR);
    expect_said("memory-in-use", {"unmapped"});
  });
}

TEST(Strict, ASmallCqIsReportedOnlyOnceItIsAtRisk) {
  strictly([](Side& side) {
    ibv_qp* qp = connected_to_itself(side, {.cq = side.new_cq(4)});
    for (int count = 0; count < 4; ++count) receive(qp, {});
    Request{IBV_WR_RDMA_WRITE}.flags(0).post(qp);
    expect_silence();
    Request{IBV_WR_RDMA_WRITE}.post(qp);
    expect_said("cq-at-risk", {"4 entries", "5 completions"});
  });
}

TEST(Strict, RoundingIsReliedOn) {
  strictly([](Side& side) {
    const Buffer buffer = side.buffer(kPage);
    Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, 16)}, buffer.remote()}
        .flags(IBV_SEND_INLINE)
        .post(connected_to_itself(side, {.cap = {4, 4, 1, 1, 0}}));
    expect_said("unasked-capacity", {"inline length is 16", "cap.max_inline_data was asked to be 0"});
  });
  strictly(
      [](Side& side) {
        ibv_qp* qp = side.new_qp({.cap = {4, 5, 1, 1, 0}});
        side.to_init(qp);
        for (int count = 0; count < 6; ++count) receive(qp, {});
        expect_said("unasked-capacity", {"receives is 6", "asked to be 5"});
      },
      "mlx5");
}

TEST(Strict, ADestroyedObjectIsRefusedOnTheDataPath) {
  strictly([](Side& side) {
    ibv_qp* datagrams = connected_to_itself(side, {.type = IBV_QPT_UD});
    ibv_ah* ah = side.new_ah(side.address_of(datagrams).gid);
    MUST(ibv_destroy_ah(ah));
    EXPECT_EQ(Request{IBV_WR_SEND}.to(ah, 5).try_post(datagrams), ENOENT);
    MUST(ibv_destroy_qp(datagrams));
    EXPECT_EQ(try_receive(datagrams, {}), ENOENT);
    MUST(ibv_destroy_cq(side.cq));
    ibv_wc wc{};
    EXPECT_LT(ibv_poll_cq(side.cq, 1, &wc), 0);
    expect_said("stale-object", {"the address handle with", "the QP 0x", "the CQ with"});
  });
}

TEST(Strict, AChildUsesItsParentsContext) {
  strictly([](Side& side) {
    if (fork() == 0) _exit(refusal(ibv_alloc_pd(side.context)));
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, 0);
    expect_said("forked-use", {"after a fork"});
  });
}

TEST(Strict, ObjectsAreLeftAtClose) {
  strictly([](Side& side) {
    side.new_qp();
    side.new_qp();
    MUST(ibv_close_device(side.context));
    expect_said("leak", {"1 CQ, 1 PD, 2 QPs", "created at uroce::test::Side::new_qp"});
  });
}

TEST(Strict, UndefinedBytesAreJunk) {
  strictly([](Side& side) {
    ibv_qp* qp = connected_to_itself(side, {.type = IBV_QPT_UD});
    const Buffer buffer = side.buffer(kPage);
    receive(qp, {buffer.sge(0, 100)});
    Request{IBV_WR_SEND}.flags(0).to(side.new_ah(side.address_of(qp).gid), qp->qp_num).post(qp);
    ibv_wc wc = side.expect_completion();
    EXPECT_EQ(wc.byte_len, kGrhBytes);
    EXPECT_EQ(buffer.copy(0, 20), Bytes(20, 0xa5));
    EXPECT_EQ(buffer.bytes[20], 0x45);
    EXPECT_NE(ibv_create_ah_from_wc(side.pd, &wc, reinterpret_cast<ibv_grh*>(buffer.bytes.data()), 1), nullptr);

    receive(qp, {}, 8);
    MUST(move_to(qp, IBV_QPS_ERR));
    wc = side.expect_completion(IBV_WC_WR_FLUSH_ERR, 8);
    EXPECT_EQ(std::pair(wc.qp_num, wc.byte_len), std::pair(qp->qp_num, 0xa5a5'a5a5));
  });
}

}  // namespace
}  // namespace uroce::test
