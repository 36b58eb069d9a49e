// A message for private memory may wait in a ring, for its receiver to copy.
#include <sys/mman.h>

#include <cstring>

#include "support/habits.h"

namespace uroce::test {
namespace {

constexpr uint32_t kLongestShort = 64;

// A busy connection is given a ring. The sender knows once a message of its own is left in one.
void warm_up(const Link& link, bool sends) {
#ifndef __x86_64__
  skip("only on x86-64 does a target copy from a ring");
#endif
  constexpr size_t kAt = 63 * kPage;
  for (uint64_t round = 1; round < 10'000; ++round) {
    if (sends) {
      link.local.word(kAt) = round;
      link.meet();
      Request{IBV_WR_SEND, {link.local.sge(kAt, 8)}}.post(link.qp);
    } else {
      receive(link.qp, {link.local.sge(kAt, 8)});
      link.meet();
    }
    link.meet();
    const bool waits_in_ring = !sends && link.local.word(kAt) != round;
    link.expect_completion();
    if (link.swap(waits_in_ring) || waits_in_ring) return;
  }
  FAIL() << "no message was left in a ring";
}

void with_ring(const QpOptions& options, const LinkBody& sender, const LinkBody& receiver) {
  const auto side_of = [&](const LinkBody& body, uint64_t seed) {
    return [&, seed](Side& side) {
      side.cq = side.new_cq(4096);
      Link link = link_up(side, options, seed, 64 * kPage);
      warm_up(link, seed == 1);
      body(link);
    };
  };
  run_configured({{"UROCE_MEMORY", "copy"}}, {side_of(sender, 1), side_of(receiver, 2)});
}

// `then` runs at the receiver once a message has arrived, and before its completion is polled.
void after_arrival(uint32_t length, const LinkBody& then) {
  with_ring(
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

TEST(Rings, AShortMessageReachesItsBufferByThePoll) {
  for (const uint32_t length : {1U, kLongestShort, kLongestShort + 1}) {
    after_arrival(length, [&](Link& link) {
      if (length > kLongestShort) {
        EXPECT_EQ(link.local.copy(0, length), pattern(1, length));
      }
      EXPECT_EQ(link.expect_completion().wc_flags, 0U);
    });
  }
}

TEST(Rings, AShortMessageReachesItsBufferBeforeItsRegionOrQpGoes) {
  after_arrival(8, [](Link& link) { MUST(ibv_dereg_mr(link.local.mr)); });
  after_arrival(8, [](Link& link) { MUST(ibv_destroy_qp(link.qp)); });
}

TEST(Rings, AShortMessageWhoseBufferIsGoneDoesNotCrashTheTeardown) {
  with_ring(
      {},
      [](Link& link) {
        link.meet();
        Request{IBV_WR_SEND, {link.local.sge(0, 8)}}.post(link.qp);
        link.expect_completion();
        link.meet();
      },
      [](Link& link) {
        const Buffer buffer = link.registered(map_pages(kPage));
        receive(link.qp, {buffer.sge(0, 8)});
        link.meet();
        link.meet();
        munmap(buffer.bytes.data(), kPage);
        EXPECT_EQ(ibv_dereg_mr(buffer.mr), 0);
        EXPECT_EQ(ibv_destroy_qp(link.qp), 0);
      });
}

// Each word of a message is a number that a later entry in its place could begin with.
TEST(Rings, DataOfAnEarlierLapIsNeverTakenForAnEntry) {
  constexpr uint32_t kRounds = 6000;
  const auto length_of = [](uint32_t round) { return round % 3 == 0 ? 8 : kLongestShort; };
  const auto word_of = [](uint32_t round) { return uint64_t{2} * 2048 + round * 5 / 3 + round % 64; };
  with_ring(
      {},
      [&](Link& link) {
        for (uint32_t round = 0; round < kRounds; ++round) {
          for (size_t place = 0; place < kLongestShort; place += 8) link.local.word(place) = word_of(round);
          link.hear<char>();
          Request{IBV_WR_SEND, {link.local.sge(0, length_of(round))}}.post(link.qp);
          link.expect_completion();
        }
      },
      [&](Link& link) {
        for (uint32_t round = 0; round < kRounds; ++round) {
          receive(link.qp, {link.local.sge(0, kLongestShort)});
          link.tell('r');
          link.expect_completion();
          ASSERT_EQ(link.local.word(length_of(round) - 8), word_of(round));
        }
        EXPECT_EQ(explanations(), "");
      });
}

TEST(Rings, AWriteThatWasServedCompletesThoughItsTargetHasClosedTheDevice) {
  for (int round = 0; round < 20; ++round) {
    constexpr uint64_t kWrites = 2000;
    run_processes({[](const Lines& lines) {
                     Side side{lines};
                     const Link link = link_up(side, {}, 1);
                     for (uint64_t count = 1; count <= kWrites; ++count) {
                       link.local.word(0) = count;
                       Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
                       if (count == kWrites) link.await_end();
                       link.expect_completion();
                     }
                     EXPECT_EQ(explanations(), "");
                   },
                   [](const Lines& lines) {
                     Side side{lines};
                     const Link link = link_up(side, {}, 2);
                     ibv_wc wc{};
                     EXPECT_TRUE(eventually([&] {
                       for (int polls = 0; polls < 100'000 && link.local.word(0) != kWrites; ++polls)
                         ibv_poll_cq(link.cq, 1, &wc);
                       return link.local.word(0) == kWrites;
                     }));
                     MUST(ibv_close_device(side.context));
                   }});
  }
}

TEST(Rings, MoreShortMessagesThanOneHoldsAllArrive) {
  constexpr uint32_t kMessages = 3000;
  with_ring(
      {.cap = {64, kMessages, 1, 1, 0}},
      [](Link& link) {
        for (int lap = 0; lap < 3; ++lap) {
          link.meet();
          for (size_t index = 0; index < kMessages; ++index) {
            Request{IBV_WR_SEND, {link.local.sge(index * kLongestShort, kLongestShort)}}.post(link.qp);
            link.expect_completion();
          }
          link.meet();
        }
      },
      [](Link& link) {
        for (int lap = 0; lap < 3; ++lap) {
          link.local.put(0, Bytes(size_t{kMessages} * kLongestShort));
          for (size_t index = 0; index < kMessages; ++index)
            receive(link.qp, {link.local.sge(index * kLongestShort, kLongestShort)});
          link.meet();
          link.meet();
          for (size_t index = 0; index < kMessages; ++index)
            EXPECT_EQ(link.expect_completion().byte_len, kLongestShort);
          EXPECT_TRUE(holds(link.local.bytes.first(size_t{kMessages} * kLongestShort),
                            pattern(1, size_t{kMessages} * kLongestShort)));
        }
      });
}

TEST(Rings, AnUnsignalledWriteForASleeperIsInPlaceByItsPollOrTheSendersNextCompletion) {
  static constexpr size_t kLength = 500;
  run_sides({[](Side& side) {
               const Link link = link_up(side, {}, 1, 64 * kPage);
               warm_up(link, true);
               for (uint64_t round = 10; round < 16; ++round) {
                 link.local.put(0, pattern(round, kLength));
                 link.meet();
                 Request{IBV_WR_RDMA_WRITE_WITH_IMM, {link.local.sge(0, kLength)}, link.remote}.flags(0).post(link.qp);
                 if (round % 3 == 0) {
                   Request{IBV_WR_SEND, {link.local.sge(0, 8)}}.post(link.qp);
                   link.expect_completion();
                 }
                 link.meet(), link.meet();
               }
             },
             [](Side& side) {
               ibv_comp_channel* channel = MUST(ibv_create_comp_channel(side.context));
               side.cq = side.new_cq(64, channel);
               const Link link = link_up(side, {}, 2, 64 * kPage);
               warm_up(link, false);
               for (uint64_t round = 10; round < 16; ++round) {
                 const auto is_in_place = [&] { return link.local.copy(0, kLength) == pattern(round, kLength); };
                 receive(link.qp, {});
                 if (round % 3 == 0) receive(link.qp, {link.local.sge(kPage, 8)});
                 MUST(ibv_req_notify_cq(link.cq, 0));
                 link.meet(), link.meet();
                 EXPECT_TRUE(is_readable(channel->fd, kPatience));
                 EXPECT_TRUE(round % 3 == 1 || (round % 3 == 0 ? is_in_place() : eventually(is_in_place)));
                 EXPECT_EQ(link.expect_completion().byte_len, kLength);
                 EXPECT_TRUE(is_in_place());
                 if (round % 3 == 0) link.expect_completion();
                 link.meet();
               }
             }});
}

// The target makes a part of each long copy, on whichever of its threads is free.
TEST(Rings, LongCopiesAreWholeThoughTheTargetIsStoppedAtAnyMoment) {
  constexpr size_t kLongest = 3 << 20;
  for (const Habit habit : kHabits) {
    run_sides({[&](Side& side) {
                 const Link link = link_up(side, {}, 1, 2 * kLongest);
                 const auto target = link.hear<pid_t>();
                 const Bytes source = pattern(3, 2 * kLongest);
                 const std::jthread stopper{[&](const std::stop_token& stop) {
                   for (std::minstd_rand random{1}; !stop.stop_requested();) {
                     std::this_thread::sleep_for(1us * (random() % 4000));
                     kill(target, SIGSTOP);
                     std::this_thread::sleep_for(1us * (random() % 1000));
                     kill(target, SIGCONT);
                   }
                 }};
                 std::minstd_rand random{2};
                 for (int round = 0; round < 300 && !testing::Test::HasFailure(); ++round) {
                   const size_t length = 40'000 + random() % (round % 8 == 0 ? kLongest - 50'000 : 200'000);
                   const Remote remote = link.remote + random() % 5000;
                   const auto sent = std::span{source}.subspan(random() % kLongest, length);
                   std::ranges::copy(sent, link.local.bytes.begin());
                   Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, length)}, remote}.post(link.qp);
                   Request{IBV_WR_RDMA_READ, {link.local.sge(kLongest, length)}, remote}.post(link.qp);
                   link.expect_completion(), link.expect_completion();
                   EXPECT_EQ(std::memcmp(&link.local.bytes[kLongest], sent.data(), length), 0) << round;
                 }
                 link.tell('d');
               },
               [&](Side& side) {
                 const Link link = link_up(side, {}, 2, kLongest);
                 link.tell(getpid());
                 Waiter{link, habit}.hear<char>();
               }});
  }
}

constexpr size_t kFlagAt = 15 * kPage;

// The receiver spins on its CQ, which invites the use of the ring, and stops just before a page is sent. Each round's
// page holds pattern(round). `follow` may send more, and `look` may poll.
void after_spinning(const std::function<void(Link&, uint64_t)>& follow,
                    const std::function<void(Link&, uint64_t)>& look) {
  constexpr uint64_t kRounds = 6;
  with_ring(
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

TEST(Rings, ALongMessageReachesItsBufferThoughThePollingHasStopped) {
  after_spinning([](Link&, uint64_t) {},
                 [](Link& link, uint64_t round) {
                   EXPECT_TRUE(eventually([&] { return link.local.copy(0, kPage) == pattern(round, kPage); }));
                 });
}

TEST(Rings, ALongMessageIsInItsBufferBeforeALaterWrite) {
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

TEST(Rings, ALongMessageNeverOverwritesALaterOneInTheSameBuffer) {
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
