// Shared receive queues.
#include <set>

#include "support/side.h"

namespace uroce::test {
namespace {

ibv_srq_attr query(ibv_srq* srq) {
  ibv_srq_attr attr{};
  MUST(ibv_query_srq(srq, &attr));
  return attr;
}

// Sends as many empty messages as it is told, until told 0.
void obedient_sender(Side& side) {
  ibv_qp* qp = side.connected_qp();
  for (int count = 0; (count = side.hear<int>()) != 0; side.tell(0)) {
    for (int i = 0; i < count; ++i) Request{IBV_WR_SEND}.post(qp);
    for (int i = 0; i < count; ++i) side.expect_completion();
  }
}

TEST(Srq, TheLimitFiresOnceAndDisarms) {
  run_sides({[](Side& side) {
               ibv_srq* srq = side.new_srq(16);
               side.connected_qp({.srq = srq});
               for (int i = 0; i < 8; ++i) receive(srq, {});
               ibv_srq_attr attr{0, 0, query(srq).max_wr + 1};
               EXPECT_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT), EINVAL);
               attr.srq_limit = 5;
               MUST(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
               side.swap(3);
               side.expect_no_event();
               EXPECT_EQ(query(srq).srq_limit, 5U);
               side.swap(1);
               EXPECT_EQ(side.expect_event(IBV_EVENT_SRQ_LIMIT_REACHED).element.srq, srq);
               EXPECT_EQ(query(srq).srq_limit, 0U);
               side.swap(2);
               side.expect_no_event();
               side.tell(0);
             },
             obedient_sender});
}

TEST(Srq, ResizingKeepsWhatIsPosted) {
  run_sides({[](Side& side) {
               side.require((side.limits.device_cap_flags & IBV_DEVICE_SRQ_RESIZE) != 0, "SRQ resizing");
               ibv_srq* srq = side.new_srq(7);
               side.connected_qp({.srq = srq});
               uint64_t posted = 0;
               while (try_receive(srq, {}, posted) == 0) ++posted;
               EXPECT_EQ(posted, query(srq).max_wr);
               ibv_srq_attr attr{2, 0, 0};
               EXPECT_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR), EINVAL);
               attr.max_wr = 31;
               MUST(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR));
               while (try_receive(srq, {}, posted) == 0) ++posted;
               EXPECT_EQ(posted, 31U);
               side.swap(31);
               for (uint64_t i = 0; i < posted; ++i) side.expect_completion(IBV_WC_SUCCESS, i);
               side.tell(0);
             },
             obedient_sender});
}

TEST(Srq, AnUnpolledReceiveHoldsOnlyItsOwnSlot) {
  run_sides({[](Side& side) {
               ibv_srq* srq = side.new_srq(3);
               ibv_cq* neglected = side.new_cq();
               side.connected_qp({.cq = neglected, .srq = srq}, 0);
               side.connected_qp({.srq = srq}, 1);
               uint64_t posted = 0;
               while (try_receive(srq, {}, posted) == 0) ++posted;
               side.swap(1, 0);
               for (uint64_t next = 1; next < 50; ++next) {
                 side.swap(1, 1);
                 side.expect_completion(IBV_WC_SUCCESS, next);
                 receive(srq, {}, posted++);
                 EXPECT_EQ(try_receive(srq, {}), ENOMEM);
               }
               EXPECT_EQ(side.completion(neglected).wr_id, 0U);
               receive(srq, {});
               side.tell(0, 0), side.tell(0, 1);
             },
             obedient_sender, obedient_sender});
}

TEST(Srq, AFailedQpReportsItsLastReceiveAndLeavesTheRest) {
  run_sides({[](Side& side) {
               ibv_srq* srq = side.new_srq(8);
               ibv_qp* failing = side.connected_qp({.srq = srq}, 0);
               side.connected_qp({.srq = srq}, 1);
               EXPECT_EQ(try_receive(failing, {}), EINVAL);
               side.expect_explained("recv-queue-absent");
               receive(srq, {}, 1);
               MUST(move_to(failing, IBV_QPS_ERR));
               EXPECT_EQ(side.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED).element.qp, failing);
               side.expect_no_completion();
               EXPECT_EQ(ibv_destroy_srq(srq), EBUSY);
               side.swap(1, 1);
               side.expect_completion(IBV_WC_SUCCESS, 1);
               side.tell(0, 0), side.tell(0, 1);
             },
             obedient_sender, obedient_sender});
}

TEST(Srq, DestroyingAQpReturnsItsUnpolledReceives) {
  run_sides({[](Side& side) {
               ibv_srq* srq = side.new_srq(3);
               ibv_qp* qp = side.connected_qp({.srq = srq});
               while (try_receive(srq, {}) == 0) {
               }
               side.swap(2);
               side.tell(0);
               MUST(ibv_destroy_qp(qp));
               side.expect_no_completion();
               EXPECT_THAT((std::array{try_receive(srq, {}), try_receive(srq, {}), try_receive(srq, {})}),
                           testing::ElementsAre(0, 0, ENOMEM));
               EXPECT_EQ(ibv_destroy_srq(srq), 0);
             },
             obedient_sender});
}

TEST(Srq, BuffersBelongToTheSrqsPdAndNotTheQps) {
  run_sides({[](Side& side) {
               ibv_pd* other = MUST(ibv_alloc_pd(side.context));
               ibv_srq* srq = side.new_srq(4, other);
               receive(srq, {side.buffer(8, kAllRights, other).sge(0, 8)});
               receive(srq, {side.buffer(8).sge(0, 8)});
               side.connected_qp({.srq = srq});
               side.expect_completion();
               side.expect_completion(IBV_WC_LOC_PROT_ERR);
             },
             [](Side& side) {
               ibv_qp* qp = side.connected_qp();
               for (const ibv_wc_status status : {IBV_WC_SUCCESS, IBV_WC_REM_OP_ERR}) {
                 Request{IBV_WR_SEND, {side.buffer(8).sge(0, 8)}}.post(qp);
                 side.expect_completion(status);
               }
             }});
}

TEST(Srq, ServesManyQpsOfManyProcesses) {
  constexpr size_t kSenders = 3;
  constexpr size_t kQps = 4;
  constexpr uint32_t kEach = 100;
  constexpr size_t kSize = 3000;
  constexpr size_t kSlots = 8;
  const auto sender = [&](Side& side) {
    std::vector<ibv_qp*> qps(kQps);
    std::ranges::generate(qps, [&] { return side.connected_qp(); });
    const Buffer data = side.buffer(kSize);
    for (uint32_t i = 0; i < kEach; ++i) {
      data.put(0, pattern(i, kSize));
      for (ibv_qp* qp : qps) Request{IBV_WR_SEND, {data.sge(0, kSize)}}.post(qp);
      for (size_t done = 0; done < kQps; ++done) side.expect_completion();
    }
  };
  run_sides({[&](Side& side) {
               ibv_srq* srq = side.new_srq(kSlots);
               for (size_t i = 0; i < kSenders * kQps; ++i) side.connected_qp({.srq = srq, .rnr_timer = 1}, i / kQps);
               const Buffer inbox = side.buffer(kSlots * kSize);
               for (size_t slot = 0; slot < kSlots; ++slot) receive(srq, {inbox.sge(slot * kSize, kSize)}, slot);
               std::map<uint32_t, uint32_t> counts;
               for (size_t i = 0; i < kSenders * kQps * kEach; ++i) {
                 const ibv_wc wc = side.expect_completion();
                 ASSERT_TRUE(holds(inbox.copy(wc.wr_id * kSize, kSize), pattern(counts[wc.qp_num]++, kSize)));
                 receive(srq, {inbox.sge(wc.wr_id * kSize, kSize)}, wc.wr_id);
               }
               EXPECT_THAT(counts, testing::Each(testing::Pair(testing::_, kEach)));
             },
             sender, sender, sender});
}

}  // namespace
}  // namespace uroce::test
