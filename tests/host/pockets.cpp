// On the copied tier, a short message travels with its completion.
#include <sys/mman.h>

#include "support/side.h"

namespace uroce::test {
namespace {

constexpr uint32_t kLongestPocketed = 56;

// `then` runs at the receiver once a message has arrived, and before its completion is polled.
void after_arrival(uint32_t length, const LinkBody& then) {
  run_configured({{"UROCE_MEMORY", "copy"}}, {[&](Side& side) {
                                                Link link = link_up(side, {}, 1);
                                                link.meet();
                                                Request{IBV_WR_SEND, {link.local.sge(0, length)}}.post(link.qp);
                                                link.expect_completion();
                                                link.meet();
                                              },
                                              [&](Side& side) {
                                                Link link = link_up(side, {}, 2);
                                                receive(link.qp, {link.local.sge(0, kPage)});
                                                link.meet();
                                                link.meet();
                                                then(link);
                                                Bytes expected = pattern(2, kPage);
                                                std::ranges::copy(pattern(1, length), expected.begin());
                                                EXPECT_EQ(link.local.copy(0, kPage), expected);
                                              }});
}

TEST(Pages, AShortMessageReachesItsBufferAtThePoll) {
  for (const uint32_t length : {1U, kLongestPocketed, kLongestPocketed + 1}) {
    after_arrival(length, [&](Link& link) {
      EXPECT_EQ(link.local.copy(0, length), pattern(length <= kLongestPocketed ? 2 : 1, length));
      EXPECT_EQ(link.expect_completion().wc_flags, 0U);
    });
  }
}

TEST(Pages, AShortMessageReachesItsBufferBeforeItsRegionOrQpGoes) {
  after_arrival(8, [](Link& link) { MUST(ibv_dereg_mr(link.local.mr)); });
  after_arrival(8, [](Link& link) { MUST(ibv_destroy_qp(link.qp)); });
}

TEST(Pages, AShortMessageWhoseBufferIsGoneDoesNotCrashTheTeardown) {
  run_configured({{"UROCE_MEMORY", "copy"}}, {[](Side& side) {
                   const Buffer buffer = side.registered(map_pages(kPage));
                   ibv_qp* qp = side.new_qp();
                   side.connect(qp, side.address_of(qp));
                   receive(qp, {buffer.sge(0, 8)});
                   Request{IBV_WR_SEND, {buffer.sge(8, 8)}}.post(qp);
                   munmap(buffer.bytes.data(), kPage);
                   EXPECT_EQ(ibv_dereg_mr(buffer.mr), 0);
                   EXPECT_EQ(ibv_destroy_qp(qp), 0);
                 }});
}

}  // namespace
}  // namespace uroce::test
