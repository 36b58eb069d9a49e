// On the copied tier, a message may travel with its completion.
#include <sys/mman.h>

#include "support/side.h"

namespace uroce::test {
namespace {

constexpr uint32_t kLongestPocketed = 56;

void on_copied_tier(const QpOptions& options, const LinkBody& sender, const LinkBody& receiver) {
  const auto side_of = [&](const LinkBody& body, uint64_t seed) {
    return [&, seed](Side& side) {
      Link link = link_up(side, options, seed, 16 * kPage);
      body(link);
    };
  };
  run_configured({{"UROCE_MEMORY", "copy"}}, {side_of(sender, 1), side_of(receiver, 2)});
}

// `then` runs at the receiver once a message has arrived, and before its completion is polled.
void after_arrival(uint32_t length, const LinkBody& then) {
  on_copied_tier(
      {},
      [&](Link& link) {
        link.meet();
        Request{IBV_WR_SEND, {link.local.sge(0, length)}}.post(link.qp);
        link.expect_completion();
        link.meet();
      },
      [&](Link& link) {
        receive(link.qp, {link.local.sge(0, kPage)});
        link.meet();
        link.meet();
        then(link);
        Bytes expected = pattern(2, kPage);
        std::ranges::copy(pattern(1, length), expected.begin());
        EXPECT_EQ(link.local.copy(0, kPage), expected);
      });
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

TEST(Pages, MoreShortMessagesThanThereArePocketsAllArrive) {
  constexpr uint32_t kMessages = 1000;
  on_copied_tier(
      {.cap = {64, kMessages, 1, 1, 0}},
      [](Link& link) {
        for (int lap = 0; lap < 3; ++lap) {
          link.meet();
          for (size_t index = 0; index < kMessages; ++index) {
            Request{IBV_WR_SEND, {link.local.sge(index * kLongestPocketed, kLongestPocketed)}}.post(link.qp);
            link.expect_completion();
          }
          link.meet();
        }
      },
      [](Link& link) {
        for (int lap = 0; lap < 3; ++lap) {
          link.local.put(0, Bytes(size_t{kMessages} * kLongestPocketed));
          for (size_t index = 0; index < kMessages; ++index)
            receive(link.qp, {link.local.sge(index * kLongestPocketed, kLongestPocketed)});
          link.meet();
          link.meet();
          // The first waits in a pocket. The last found none, and went straight to its buffer.
          EXPECT_EQ(link.local.word(0), 0U);
          EXPECT_NE(link.local.word(size_t{kMessages - 1} * kLongestPocketed), 0U);
          for (size_t index = 0; index < kMessages; ++index)
            EXPECT_EQ(link.expect_completion().byte_len, kLongestPocketed);
          EXPECT_TRUE(holds(link.local.bytes.first(size_t{kMessages} * kLongestPocketed),
                            pattern(1, size_t{kMessages} * kLongestPocketed)));
        }
      });
}

constexpr size_t kFlagAt = 15 * kPage;

// The receiver spins on its CQ, which invites a long pocket, and stops just before a page is sent. Each round's page
// holds pattern(round). `follow` may send more, and `look` may poll.
void after_spinning(const std::function<void(Link&, uint64_t)>& follow,
                    const std::function<void(Link&, uint64_t)>& look) {
  constexpr uint64_t kRounds = 6;
  on_copied_tier(
      {},
      [&](Link& link) {
        for (uint64_t round = 10; round < 10 + kRounds; ++round) {
          link.local.put(0, pattern(round, kPage));
          link.meet();
          Request{IBV_WR_SEND, {link.local.sge(0, kPage)}}.post(link.qp);
          link.expect_completion();
          if (round >= 12) follow(link, round);  // The first two warm the connection up.
        }
      },
      [&](Link& link) {
        for (uint64_t round = 10; round < 10 + kRounds; ++round) {
          receive(link.qp, {link.local.sge(0, 8 * kPage)});
          ibv_wc wc{};
          for (int polls = 0; polls < 20; ++polls) ASSERT_EQ(ibv_poll_cq(link.cq, 1, &wc), 0);
          link.meet();
          if (round >= 12) look(link, round);
          EXPECT_GE(link.expect_completion().byte_len, kPage);
        }
      });
}

TEST(Pages, ALongMessageReachesItsBufferThoughThePollingHasStopped) {
  after_spinning([](Link&, uint64_t) {},
                 [](Link& link, uint64_t round) {
                   EXPECT_TRUE(eventually([&] { return link.local.copy(0, kPage) == pattern(round, kPage); }));
                 });
}

TEST(Pages, ALongMessageIsInItsBufferBeforeALaterWrite) {
  after_spinning(
      [](Link& link, uint64_t round) {
        link.local.word(kFlagAt) = round;
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(kFlagAt, 8)}, link.remote + kFlagAt}.post(link.qp);
        link.expect_completion();
        link.meet();
      },
      [](Link& link, uint64_t round) {
        link.meet();
        EXPECT_EQ(link.local.copy(kFlagAt, 1).front(), round);
        EXPECT_TRUE(holds(link.local.bytes.first(kPage), pattern(round, kPage)));
      });
}

TEST(Pages, ALongMessageNeverOverwritesALaterOneInTheSameBuffer) {
  after_spinning(
      [](Link& link, uint64_t round) {
        link.local.put(0, pattern(round + 100, 8 * kPage));
        Request{IBV_WR_SEND, {link.local.sge(0, 8 * kPage)}}.post(link.qp);
        link.expect_completion();
        link.meet();
      },
      [](Link& link, uint64_t round) {
        receive(link.qp, {link.local.sge(0, 8 * kPage)});
        link.meet();
        EXPECT_EQ(link.expect_completion().byte_len, kPage);
        EXPECT_TRUE(holds(link.local.bytes.first(8 * kPage), pattern(round + 100, 8 * kPage)));
      });
}

}  // namespace
}  // namespace uroce::test
