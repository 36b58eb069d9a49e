// Waiting for a receive, and for an answer.
#include <dlfcn.h>

#include <filesystem>
#include <thread>

#include "support/side.h"

namespace uroce::test {
namespace {

using Clock = std::chrono::steady_clock;

TEST(Retries, LaterRequestsWaitBehindASendWhileThePosterIsAway) {
  run_link(
      {},
      [](Link& link) {
        Request{IBV_WR_SEND, {link.local.sge(0, 8)}}.id(1).post(link.qp);
        Request{IBV_WR_RDMA_WRITE_WITH_IMM, {link.local.sge(0, 8)}, link.remote + 8}.id(2).post(link.qp);
        link.expect_no_completion();
        link.meet();
        link.meet();  // Blocked here, we drive nothing.
        link.expect_completion(IBV_WC_SUCCESS, 1);
        link.expect_completion(IBV_WC_SUCCESS, 2);
      },
      [](Link& link) {
        link.meet();
        EXPECT_TRUE(holds(link.local.bytes, pattern(2, kLinkBytes)));
        for (int i = 0; i < 2; ++i) receive(link.qp, {link.local.sge(0, 8)});
        for (int i = 0; i < 2; ++i) link.expect_completion();
        EXPECT_EQ(link.local.copy(8, 8), pattern(1, 8));
        link.meet();
      });
}

TEST(Retries, RnrGivesUpAfterItsCountOfTheRespondersTimer) {
  for (const uint8_t retries : {0, 3}) {
    run_link(
        {.rnr_retries = retries, .rnr_timer = 1}, {.rnr_timer = 22},
        [&](Link& link) {  // 22 is 20.48 ms.
          const auto began = Clock::now();
          Request{IBV_WR_SEND}.post(link.qp);
          link.expect_completion(IBV_WC_RNR_RETRY_EXC_ERR);
          EXPECT_GE(Clock::now() - began, retries * 20ms);
          link.expect_explained("no-receive");
          link.meet();
        },
        [](Link& link) {
          link.meet();
          EXPECT_EQ(state_of(link.qp), IBV_QPS_RTS);
        });
  }
}

TEST(Retries, ARequestArrivesOnceThePeerReachesRtr) {
  const QpOptions patient{.timeout = 16};
  run_sides({[&](Side& side) {
               ibv_qp* qp = side.new_qp();
               side.connect(qp, side.swap(side.address_of(qp)), patient);
               Request{IBV_WR_SEND}.post(qp);
               side.expect_no_completion();
               side.meet();
               side.expect_completion();
             },
             [](Side& side) {
               ibv_qp* qp = side.new_qp();
               side.to_init(qp);
               receive(qp, {});
               const QpAddress peer = side.swap(side.address_of(qp));
               side.meet();
               side.to_rtr(qp, peer);
               side.expect_completion();
               EXPECT_EQ(side.expect_event(IBV_EVENT_COMM_EST).element.qp, qp);
             }});
}

// A card would resend only after the ACK timeout, which here outlasts the test's patience.
TEST(Retries, APeerThatIsLateToRtrCostsNoAckTimeoutAndNoRetry) {
  constexpr QpOptions kSlowToResend{.timeout = 26, .retries = 0};
  for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM}) {
    run_configured({{"UROCE_PROFILE", "generic"}}, {[&](Side& side) {
                                                      ibv_qp* qp = side.new_qp();
                                                      side.connect(qp, side.swap(side.address_of(qp)), kSlowToResend);
                                                      side.meet();
                                                      Request{opcode}.post(qp);
                                                      side.expect_no_completion();
                                                      side.meet();
                                                      side.meet();  // Blocked here, we drive nothing.
                                                      side.expect_completion();
                                                    },
                                                    [&](Side& side) {
                                                      ibv_qp* qp = side.new_qp();
                                                      const QpAddress peer = side.swap(side.address_of(qp));
                                                      if (opcode == IBV_WR_SEND) side.to_init(qp);
                                                      side.meet();
                                                      side.meet();
                                                      if (opcode != IBV_WR_SEND) side.to_init(qp);
                                                      receive(qp, {});
                                                      side.to_rtr(qp, peer);
                                                      side.expect_completion();
                                                      side.meet();
                                                    }});
  }
}

// The requester connects to a spoiled address; the responder is then changed by `upset`.
void expect_timeout(const std::function<void(QpAddress&, QpOptions&)>& spoil, const std::function<void(ibv_qp*)>& upset,
                    const char* rule, const char* rule_on_wire = "no-answer") {
  run_sides({[&](Side& side) {
               QpOptions options{.timeout = 11, .retries = 2};  // 8.4 ms.
               ibv_qp* qp = side.new_qp();
               QpAddress peer = side.swap(side.address_of(qp));
               spoil(peer, options);
               side.connect(qp, peer, options);
               side.meet();
               const auto began = Clock::now();
               Request{IBV_WR_RDMA_WRITE}.id(1).post(qp);
               Request{IBV_WR_RDMA_WRITE}.id(2).post(qp);
               side.expect_completion(IBV_WC_RETRY_EXC_ERR, 1);
               EXPECT_GE(Clock::now() - began, 3 * 8ms);
               side.expect_completion(IBV_WC_WR_FLUSH_ERR, 2);
               side.expect_explained(is_on_wire() ? rule_on_wire : rule);
             },
             [&](Side& side) {
               ibv_qp* qp = side.new_qp();
               side.connect(qp, side.swap(side.address_of(qp)));
               upset(qp);
               side.meet();
             }});
}
void as_given(QpAddress& /*peer*/, QpOptions& /*options*/) {}
void untouched(ibv_qp* /*qp*/) {}

TEST(Retries, TimeOutOnAWrongQpNumber) {
  expect_timeout([](QpAddress& peer, QpOptions&) { peer.qpn ^= 0x4000; }, untouched, "peer-absent");
}
TEST(Retries, TimeOutOnADestroyedQp) {
  expect_timeout(
      as_given, [](ibv_qp* qp) { MUST(ibv_destroy_qp(qp)); }, "peer-absent");
}
TEST(Retries, TimeOutOnAFailedQp) {
  expect_timeout(
      as_given, [](ibv_qp* qp) { MUST(move_to(qp, IBV_QPS_ERR)); }, "peer-state");
}
TEST(Retries, TimeOutOnAWrongPsn) {
  expect_timeout([](QpAddress&, QpOptions& options) { options.psn += 50; }, untouched, "psn-mismatch");
}
TEST(Retries, TimeOutOnAGidThatLeadsNowhere) {
  expect_timeout([](QpAddress& peer, QpOptions&) { peer.gid.raw[15] ^= 0x40; }, untouched, "peer-address",
                 is_on_two_hosts() ? "no-answer" : "peer-address");
}

TEST(Retries, TimeOutOnceThePeerHasExited) {
  run_link(
      {.timeout = 14, .retries = 2},
      [](Link& link) {
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote + kPage}.post(link.qp);
        link.expect_completion();
        link.meet();
        link.await_end();
        link.expect_no_event();
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote + kPage}.post(link.qp);
        link.expect_completion(IBV_WC_RETRY_EXC_ERR);
      },
      [](Link& link) {
        link.meet();
        raise(SIGKILL);
      });
}

TEST(Retries, ATimeoutOfZeroWaitsForEver) {
  run_link(
      {.timeout = 0, .retries = 0},
      [](Link& link) {
        link.meet();
        Request{IBV_WR_RDMA_WRITE}.post(link.qp);
        link.expect_no_completion();
        MUST(move_to(link.qp, IBV_QPS_ERR));
        link.expect_completion(IBV_WC_WR_FLUSH_ERR);
      },
      [](Link& link) {
        MUST(move_to(link.qp, IBV_QPS_ERR));
        link.meet();
      });
}

void expect_waiting_until_flushed(const Side& side, ibv_qp* qp) {
  Request{IBV_WR_RDMA_WRITE}.post(qp);
  side.expect_explained("fault-injected");
  side.expect_no_completion();
  EXPECT_EQ(state_of(qp), IBV_QPS_RTS);
  MUST(move_to(qp, IBV_QPS_ERR));
  side.expect_completion(IBV_WC_WR_FLUSH_ERR);
}

// With the command that belongs to the library in use.
void inject_here(const std::string& fault) {
  Dl_info library{};
  ASSERT_NE(dladdr(dlsym(RTLD_DEFAULT, "ibv_open_device"), &library), 0);
  const auto command = std::filesystem::path{library.dli_fname}.parent_path() / "../../bin/uroce";
  const std::string line = "env -u LD_PRELOAD '" + command.string() + "' inject --pid " + std::to_string(getpid());
  ASSERT_EQ(std::system((line + " " + fault + " >/dev/null").c_str()), 0);
}

TEST(Retries, ATimeoutOfZeroWaitsForEverUnderADropFault) {
  const SideBody peer = [](Side& side) { side.connected_qp(); };
  run_configured({{"UROCE_FAULT", "drop:opcode=RDMA_WRITE"}},
                 {[](Side& side) { expect_waiting_until_flushed(side, side.connected_qp({.timeout = 0})); }, peer});
}

// The QP keeps the transport that it had before the fault came.
TEST(Retries, ATimeoutOfZeroWaitsForEverUnderADropFaultThatComesLater) {
  for (const char* fault : {"drop", "drop:nth=1"}) {
    run_configured({{"UROCE_PROFILE", "generic"}}, {[&](Side& side) {
                                                      ibv_qp* qp = side.connected_qp({.timeout = 0});
                                                      inject_here(fault);
                                                      expect_waiting_until_flushed(side, qp);
                                                    },
                                                    [](Side& side) { side.connected_qp(); }});
  }
}

}  // namespace
}  // namespace uroce::test
