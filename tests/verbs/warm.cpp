// A connection that has been carrying requests refuses all that a new one would.
#include "support/side.h"

namespace uroce::test {
namespace {

constexpr size_t kInside = 2 * kPage;  // Away from the buffer's partial pages.

Request small_write(const Link& link) {
  return Request{IBV_WR_RDMA_WRITE, {link.local.sge(kInside, 8)}, link.remote + kInside};
}

void after_traffic(const LinkBody& responder_does, const LinkBody& requester_does) {
  run_link(
      {.timeout = 14, .retries = 2},
      [&](Link& link) {
        for (int done = 0; done < 3; ++done) small_write(link).post(link.qp), link.expect_completion();
        link.meet();
        link.meet();
        requester_does(link);
      },
      [&](Link& link) {
        link.meet();
        responder_does(link);
        link.meet();
      });
}

LinkBody write_fails_with(ibv_wc_status status) {
  return [status](Link& link) {
    small_write(link).post(link.qp);
    link.expect_completion(status);
  };
}

TEST(Warm, ARightThatWasWithdrawnIsMissed) {
  after_traffic(
      [](Link& link) {
        ibv_qp_attr attr{.qp_access_flags = IBV_ACCESS_REMOTE_READ};
        MUST(ibv_modify_qp(link.qp, &attr, IBV_QP_ACCESS_FLAGS));
      },
      write_fails_with(IBV_WC_REM_INV_REQ_ERR));
}

TEST(Warm, ARegionThatIsGoneIsMissed) {
  after_traffic([](Link& link) { MUST(ibv_dereg_mr(link.local.mr)); }, write_fails_with(IBV_WC_REM_ACCESS_ERR));
}

TEST(Warm, APeerThatFailedIsSilent) {
  after_traffic([](Link& link) { MUST(move_to(link.qp, IBV_QPS_ERR)); }, write_fails_with(IBV_WC_RETRY_EXC_ERR));
}

TEST(Warm, APeerThatNowAnswersAnotherQpIsSilentThoughItsPsnIsRight) {
  after_traffic(
      [](Link& link) {
        const QpAddress other{link.peer.gid, link.peer.qpn ^ 0x40, attributes_of(link.qp).rq_psn};
        MUST(move_to(link.qp, IBV_QPS_RESET));
        link.connect(link.qp, other);
      },
      write_fails_with(IBV_WC_RETRY_EXC_ERR));
}

TEST(Warm, ABadLocalKeyAndTooMuchInlineDataAreRefused) {
  after_traffic(passive, [](Link& link) {
    EXPECT_NE(Request(IBV_WR_RDMA_WRITE, {link.local.sge(kInside, kPage)}, link.remote + kInside)
                  .flags(IBV_SEND_INLINE)
                  .try_post(link.qp),
              0);
    small_write(link).post(link.qp), link.expect_completion();
    Request request = small_write(link);
    request.wr().sg_list->lkey ^= 1;
    request.post(link.qp);
    link.expect_completion(IBV_WC_LOC_PROT_ERR);
  });
}

TEST(Warm, AReceiveThatIsTooShortFailsTheSend) {
  after_traffic([](Link& link) { receive(link.qp, {link.local.sge(kInside, 7)}); },
                [](Link& link) {
                  Request{IBV_WR_SEND, {link.local.sge(kInside, 8)}}.post(link.qp);
                  link.expect_completion(IBV_WC_REM_INV_REQ_ERR);
                });
}

TEST(Warm, TheEndOfABurstArrivesThoughItsSenderNeverCallsAgain) {
  constexpr size_t kWords = 40;
  run_link(
      {},
      [](Link& link) {
        for (int done = 0; done < 100; ++done) small_write(link).post(link.qp), link.expect_completion();
        for (size_t word = 0; word < kWords; ++word)
          Request{IBV_WR_RDMA_WRITE, {link.local.sge(word * 8, 8)}, link.remote + word * 8}.flags(0).post(link.qp);
      },
      [](Link& link) {
        EXPECT_TRUE(eventually([&] { return link.local.copy(0, kWords * 8) == pattern(1, kWords * 8); }));
      });
}

}  // namespace
}  // namespace uroce::test
