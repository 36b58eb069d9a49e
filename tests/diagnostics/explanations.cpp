// What is said, to whom, and how often.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <regex>

#include "support/trials.h"

namespace uroce::test {
namespace {

long times_said(const std::string& phrase) {
  const std::string text = explanations();
  const std::regex pattern{phrase};
  return std::distance(std::sregex_iterator{text.begin(), text.end(), pattern}, {});
}

void await_said(const std::string& rule, std::initializer_list<std::string> phrases) {
  eventually([&] { return times_said(rule) != 0; });
  expect_said(rule, phrases);
}

TEST(Explanations, BothEndsLearnWhyARequestWasRefusedAndTheFlushesAddNothing) {
  run_link(
      {},
      [](Link& link) {
        const std::string owner = "in process " + std::to_string(link.hear<pid_t>());
        MUST(post_chain(link.qp,
                        {Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 100)}, link.remote + (kLinkBytes - 93)}.id(7),
                         Request{IBV_WR_SEND}, Request{IBV_WR_SEND}})
                 .first);
        link.expect_completion(IBV_WC_REM_ACCESS_ERR, 7);
        for (int left = 2; left > 0; --left) link.expect_completion(IBV_WC_WR_FLUSH_ERR);
        expect_said("key-range", {"RDMA_WRITE 7", owner, "end 7 bytes past it", "WR_FLUSH_ERR",
                                  "posted at uroce::test::post_chain"});
        EXPECT_EQ(times_said("uroce: "), 1);
      },
      [](Link& link) {
        link.tell(getpid());
        link.expect_event(IBV_EVENT_QP_ACCESS_ERR);
        expect_said("key-range", {"IBV_EVENT_QP_ACCESS_ERR", "end 7 bytes past it"});
        EXPECT_EQ(times_said("uroce: "), 1);
      });
}

TEST(Explanations, AReceiverKnowsWhyByTheTimeThatItPollsTheError) {
  run_link(
      {},
      [](Link& link) {
        link.meet();
        Request{IBV_WR_SEND, {link.local.sge(0, 100)}}.post(link.qp);
      },
      [](Link& link) {
        receive(link.qp, {link.local.sge(0, 64)}, 9);
        link.meet();
        link.expect_completion(IBV_WC_LOC_LEN_ERR);
        await_said("recv-too-short", {"100 bytes arrived", "receive 9 holds 64"});
      });
}

TEST(Explanations, AStaleKeySaysWhenItWentAndASilentPeerThatItHasExited) {
  run_link(
      {},
      [](Link& link) {
        link.meet();
        Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
        link.expect_completion(IBV_WC_REM_ACCESS_ERR);
        EXPECT_EQ(times_said(R"(was deregistered \d\d?\.\d{3} s ago by process \d+)"), 1);
      },
      [](Link& link) {
        MUST(ibv_dereg_mr(link.local.mr));
        link.meet();
      });
  run_link(
      {},
      [](Link& link) {
        Request{IBV_WR_RDMA_WRITE}.post(link.qp);
        link.expect_completion();
        link.meet();
        link.await_end();
        Request{IBV_WR_RDMA_WRITE}.post(link.qp);
        link.expect_completion(IBV_WC_RETRY_EXC_ERR);
        expect_said("peer-absent", {"it answered earlier, so its process has exited"});
      },
      [](Link& link) {
        link.meet();
        raise(SIGKILL);
      });
}

TEST(Explanations, ProbingForALimitIsExplainedOnce) {
  alone([](Side& side) {
    errno = 0;
    for (uint32_t size = 4096; try_qp(side, {1, 1, 1, 1, size}).error != 0;) size -= 8;
    EXPECT_EQ(times_said("uroce: "), 1);
    EXPECT_EQ(try_qp(side, {1, 1, 99, 1, 0}).error, EINVAL);
    EXPECT_EQ(times_said("queue-capacity"), 2);
  });
}

TEST(Explanations, AnEndlessWaitIsWarnedOfOnce) {
  alone([](Side& side) {
    ibv_qp* waiting = connected_to_itself(side);
    Request{IBV_WR_SEND}.id(5).post(waiting);
    ibv_qp* jammed = connected_to_itself(side, {.cap = {4, 4, 1, 1, 0}});
    for (int count = 0; count < 4; ++count) Request{IBV_WR_RDMA_WRITE}.flags(0).post(jammed);
    await_said("rnr-forever", {"SEND 5", "rnr_retry is 7"});
    await_said("send-queue-jammed", {"all 4 of its slots"});
    EXPECT_EQ(times_said("uroce: warning"), 2);
    receive(waiting, {});
    side.expect_completion();
  });
}

TEST(Explanations, RegisteringPastTheLockedMemoryLimit) {
  run_configured({{"UROCE_MEMLOCK", "64K"}}, {[](Side& side) {
                   const Buffer first = side.registered(map_pages(40 << 10));
                   const std::span more = map_pages(28 << 10);
                   EXPECT_EQ(refusal(ibv_reg_mr(side.pd, more.data(), more.size(), 0)), ENOMEM);
                   expect_said("memlock", {"40960 bytes are pinned", "28672 more", "`ulimit -l` 64"});
                   EXPECT_EQ(refusal(ibv_reg_mr(side.pd, more.data(), more.size(), IBV_ACCESS_ON_DEMAND)), 0);
                   MUST(ibv_dereg_mr(first.mr));
                   EXPECT_EQ(refusal(ibv_reg_mr(side.pd, more.data(), more.size(), 0)), 0);
                 }});
}

TEST(Explanations, AnIwarpQpCannotBeConnectedByHand) {
  under("cxgb4", [](Side& side) {
    ibv_qp* qp = side.new_qp();
    ibv_ah_attr path = side.path_to(side.address_of(qp).gid);
    path.dlid = 0;
    EXPECT_EQ(try_rtr(side, qp, path), EINVAL);
    expect_said("iwarp-needs-cm", {"librdmacm"});
  });
}

}  // namespace
}  // namespace uroce::test
