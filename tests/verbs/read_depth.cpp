// A requester that keeps more READs and atomics in flight than the responder's max_dest_rd_atomic.
#include "support/habits.h"

namespace uroce::test {
namespace {

constexpr uint8_t kGrantedDepth = 2;
constexpr size_t kFetches = 8;
constexpr size_t kLongRead = 1 << 20;

void with_depths(uint8_t requested, const LinkBody& requester, const LinkBody& responder) {
  const auto end = [](const QpOptions& options, const LinkBody& body) {
    return [options, &body](Side& side) {
      add_idle_thread();
      Link link = link_up(side, options, 1, kLongRead);
      body(link);
    };
  };
  run_sides({end({.read_depth = requested}, requester), end({.responder_depth = kGrantedDepth}, responder)});
}

Request fetch(const Link& link, ibv_wr_opcode opcode = IBV_WR_RDMA_READ, size_t length = 8) {
  return Request{opcode, {link.local.sge(0, length)}, link.remote};
}

// How many succeed first depends on how soon the responder answers them.
void expect_one_refused(const Link& link) {
  size_t seen = 1;
  ibv_wc_status status = link.completion().status;
  for (; status == IBV_WC_SUCCESS && seen < kFetches; ++seen) status = link.completion().status;
  link.tell(status);
  ASSERT_EQ(status, IBV_WC_REM_INV_REQ_ERR);
  for (; seen < kFetches; ++seen) link.expect_completion(IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(state_of(link.qp), IBV_QPS_ERR);
  link.expect_refusal_explained("read-depth");
}

void expect_to_refuse(Link& link) {
  ASSERT_EQ(link.hear<ibv_wc_status>(), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(link.expect_event(IBV_EVENT_QP_REQ_ERR).element.qp, link.qp);
  EXPECT_EQ(state_of(link.qp), IBV_QPS_ERR);
  link.expect_explained("read-depth");
}

// Requests that are posted singly may each be over before the next.
TEST(ReadDepth, IsEnforcedOnAChain) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    SCOPED_TRACE(opcode);
    with_depths(
        kFetches,
        [&](Link& link) {
          MUST(post_chain(link.qp, std::vector(kFetches, fetch(link, opcode))).first);
          expect_one_refused(link);
        },
        expect_to_refuse);
  }
}

TEST(ReadDepth, HoldsBackARequesterThatAskedForNoMoreThanWasGranted) {
  with_depths(
      kGrantedDepth,
      [](Link& link) {
        MUST(post_chain(link.qp, std::vector(kFetches, fetch(link))).first);
        for (size_t count = 0; count < kFetches; ++count) fetch(link, IBV_WR_RDMA_READ, kLongRead / 8).post(link.qp);
        for (size_t count = 0; count < 2 * kFetches; ++count) link.expect_completion();
      },
      passive);
}

TEST(ReadDepth, IsNotExceededByRequestsThatAreFencedOrAwaited) {
  with_depths(
      kFetches,
      [](Link& link) {
        MUST(post_chain(link.qp, std::vector(kFetches, fetch(link).flags(IBV_SEND_SIGNALED | IBV_SEND_FENCE))).first);
        for (size_t count = 0; count < kFetches; ++count) link.expect_completion();
        for (size_t count = 0; count < kFetches; ++count) fetch(link).post(link.qp), link.expect_completion();
      },
      passive);
}

// A READ is over once its data has come, whether or not its completion has been polled.
TEST(ReadDepth, IsNotExceededByRequestsThatAreOverButUnpolled) {
  with_depths(
      kFetches,
      [](Link& link) {
        for (size_t count = 0; count < kFetches; ++count) {
          link.local.word(0) = 0;
          fetch(link, IBV_WR_RDMA_READ, kPage).post(link.qp);
          ASSERT_TRUE(eventually([&] { return link.local.word(0) != 0; }));
          std::this_thread::sleep_for(2ms);
        }
        for (size_t count = 0; count < kFetches; ++count) link.expect_completion();
      },
      passive);
}

}  // namespace
}  // namespace uroce::test
