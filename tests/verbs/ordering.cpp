// The order in which requests take effect in another process's private memory, however that process waits.
#include "support/habits.h"

namespace uroce::test {
namespace {

// A target that is stopped follows its habit only between rounds.
struct Target {
  Habit habit;
  bool is_stopped = false;
};
void PrintTo(const Target& target, std::ostream* out) {
  PrintTo(target.habit, out);
  if (target.is_stopped) *out << "AndIsStopped";
}

class Ordering : public testing::TestWithParam<Target> {
 protected:
  static constexpr size_t kBytes = 256 << 10;
  // Short enough for a queue entry, for one packet, for a few, and for a bulk copy.
  static constexpr std::array<size_t, 5> kLengths{8, 48, 1000, 9000, kBytes / 2};
  static constexpr uint64_t kRounds = 50;

  void SetUp() override {
    if (GetParam().is_stopped && is_on_wire()) GTEST_SKIP() << "on the wire, a stopped process answers nothing";
  }

  // Each pair of lengths comes twice.
  static size_t first_length(uint64_t round) { return kLengths.at(round % kLengths.size()); }
  static size_t second_length(uint64_t round) { return kLengths.at(round / kLengths.size() % kLengths.size()); }

  static void run(const LinkBody& initiator, const std::function<void(Link&, Waiter&)>& target) {
    run_sides({[&](Side& side) {
                 add_idle_thread();
                 Link link = link_up(side, {}, 1, 2 * kBytes);
                 target_process = link.hear<pid_t>();
                 initiator(link);
               },
               [&](Side& side) {
                 add_idle_thread();
                 Link link = link_up(side, {}, 2, 2 * kBytes);
                 link.tell(getpid());
                 Waiter waiter{link, GetParam().habit};
                 target(link, waiter);
               }});
  }
  // The target only waits, until the initiator has returned.
  static void run(const LinkBody& initiator) {
    run([&](Link& link) { initiator(link), link.meet(); }, [](Link&, Waiter& waiter) { waiter.meet(); });
  }

  static Undo stop_target_if_wanted() {
    if (GetParam().is_stopped) return stop_process(target_process);
    return [] {};
  }

  // Singly or as a chain, by turns. Only the last is signalled.
  static void post_all(const Link& link, uint64_t round, std::vector<Request> requests) {
    for (Request& request : std::span{requests}.first(requests.size() - 1)) request.flags(0);
    if (round % 2 == 0) return MUST(post_chain(link.qp, requests).first);
    for (Request& request : requests) request.post(link.qp);
  }

  // A target that is to be stopped stays so until the completion, or in every third round only while they are posted.
  // It may then find requests that the initiator is about to carry out in its place.
  static void complete_all(const Link& link, uint64_t round, std::vector<Request> requests) {
    const Undo resume = stop_target_if_wanted();
    post_all(link, round, std::move(requests));
    if (round % 3 == 2) resume();
    link.expect_completion();
    resume();
  }

  // Fills that part of the local buffer with pattern(seed), and writes it to `to` at the peer.
  static Request write_of(const Link& link, uint64_t seed, size_t from, size_t length, size_t to = 0) {
    link.local.put(from, pattern(seed, length));
    return Request{IBV_WR_RDMA_WRITE, {link.local.sge(from, length)}, link.remote + to};
  }

 private:
  static inline pid_t target_process;
};
INSTANTIATE_TEST_SUITE_P(, Ordering,
                         testing::Values(Target{Habit::kPolls}, Target{Habit::kSleeps}, Target{Habit::kAlternates},
                                         Target{Habit::kPolls, true}),
                         testing::PrintToStringParamName());

TEST_P(Ordering, TheLaterOfTwoOverlappingWritesWins) {
  run(
      [](Link& link) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          complete_all(link, round,
                       {write_of(link, 2 * round, 0, first_length(round)),
                        write_of(link, 2 * round + 1, kBytes, second_length(round))});
          link.meet(), link.meet();
        }
      },
      [](Link& link, Waiter& waiter) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          Bytes expected = pattern(2 * round, std::max(first_length(round), second_length(round)));
          std::ranges::copy(pattern(2 * round + 1, second_length(round)), expected.begin());
          waiter.meet();
          ASSERT_TRUE(holds(link.local.bytes.first(expected.size()), expected)) << "round " << round;
          waiter.meet();
        }
      });
}

TEST_P(Ordering, AReadSeesTheWriteBeforeIt) {
  run([](Link& link) {
    Bytes remote = pattern(2, kBytes);
    for (uint64_t round = 0; round < kRounds; ++round) {
      const size_t length = second_length(round);
      std::ranges::copy(pattern(10 + round, first_length(round)), remote.begin());
      complete_all(link, round,
                   {write_of(link, 10 + round, 0, first_length(round)),
                    Request{IBV_WR_RDMA_READ, {link.local.sge(kBytes, length)}, link.remote}});
      ASSERT_TRUE(holds(link.local.bytes.subspan(kBytes, length), {remote.data(), remote.data() + length}))
          << "round " << round;
    }
  });
}

TEST_P(Ordering, AFencedWriteLeavesTheReadBeforeItTheOldBytes) {
  run([](Link& link) {
    Bytes remote = pattern(2, kBytes);
    for (uint64_t round = 0; round < kRounds; ++round) {
      const size_t length = first_length(round);
      complete_all(link, round,
                   {Request{IBV_WR_RDMA_READ, {link.local.sge(kBytes, length)}, link.remote},
                    write_of(link, 10 + round, 0, second_length(round)).flags(IBV_SEND_SIGNALED | IBV_SEND_FENCE)});
      ASSERT_TRUE(holds(link.local.bytes.subspan(kBytes, length), {remote.data(), remote.data() + length}))
          << "round " << round;
      std::ranges::copy(pattern(10 + round, second_length(round)), remote.begin());
    }
  });
}

TEST_P(Ordering, AnAtomicSeesTheWriteBeforeItAndAReadSeesTheAtomic) {
  run([](Link& link) {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const size_t word = first_length(round) - 8;
      const Request write = write_of(link, round, 0, first_length(round));
      const uint64_t written = link.local.word(word);
      Request atomic{round % 4 < 2 ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP,
                     {link.local.sge(kBytes, 8)},
                     link.remote + word};
      complete_all(link, round,
                   {write, round % 4 < 2 ? atomic.operands(5) : atomic.operands(written, written + 5),
                    Request{IBV_WR_RDMA_READ, {link.local.sge(kBytes + 8, 8)}, link.remote + word}});
      ASSERT_EQ(link.local.word(kBytes), written) << "round " << round;
      ASSERT_EQ(link.local.word(kBytes + 8), written + 5) << "round " << round;
    }
  });
}

TEST_P(Ordering, AWriteIsInPlaceWhenTheReceiveOfALaterSendCompletes) {
  run(
      [](Link& link) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          link.local.put(kBytes, pattern(2 * round + 1, second_length(round)));
          link.meet();
          complete_all(link, round,
                       {write_of(link, 2 * round, 0, first_length(round)),
                        Request{IBV_WR_SEND, {link.local.sge(kBytes, second_length(round))}}});
        }
      },
      [](Link& link, Waiter& waiter) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          const Bytes written = pattern(2 * round, first_length(round));
          const Bytes sent = pattern(2 * round + 1, second_length(round));
          receive(link.qp, {link.local.sge(kBytes, kBytes)});
          waiter.meet();
          ASSERT_EQ(waiter.completion().status, IBV_WC_SUCCESS);
          ASSERT_EQ(link.local.bytes[written.size() - 1], written.back()) << "round " << round;
          ASSERT_TRUE(holds(link.local.bytes.first(written.size()), written)) << "round " << round;
          ASSERT_TRUE(holds(link.local.bytes.subspan(kBytes, sent.size()), sent)) << "round " << round;
        }
      });
}

// Even a short message, which may travel in its completion.
TEST_P(Ordering, AWriteOverwritesTheMessageBeforeIt) {
  run(
      [](Link& link) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          link.local.put(0, pattern(2 * round, first_length(round)));
          link.meet();
          complete_all(link, round,
                       {Request{IBV_WR_SEND, {link.local.sge(0, first_length(round))}},
                        write_of(link, 2 * round + 1, kBytes, second_length(round))});
          link.meet();
        }
      },
      [](Link& link, Waiter& waiter) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          Bytes expected = pattern(2 * round, std::max(first_length(round), second_length(round)));
          std::ranges::copy(pattern(2 * round + 1, second_length(round)), expected.begin());
          receive(link.qp, {link.local.sge(0, kBytes)});
          waiter.meet(), waiter.meet();
          ASSERT_EQ(waiter.completion().status, IBV_WC_SUCCESS);
          ASSERT_TRUE(holds(link.local.bytes.first(expected.size()), expected)) << "round " << round;
        }
      });
}

// Programs watch the last byte in place of a completion. The initiator does not poll, so nothing of it helps.
TEST_P(Ordering, TheLastByteOfAWriteLandsLast) {
  count_on_last_word();
  run(
      [](Link& link) {
        for (uint64_t round = 1; round <= kRounds; ++round) {
          const size_t length = first_length(round) + round % 7;
          const size_t split = round % 2 == 0 ? length / 2 : length - 1;
          link.local.put(0, Bytes(length, round));
          Request write{IBV_WR_RDMA_WRITE, {link.local.sge(0, length)}, link.remote};
          if (round % 3 == 0)
            write = Request{
                IBV_WR_RDMA_WRITE, {link.local.sge(0, split), link.local.sge(split, length - split)}, link.remote};
          link.meet();
          const Undo resume = stop_target_if_wanted();
          write.post(link.qp);
          resume();
          link.meet();
          link.expect_completion();
        }
      },
      [](Link& link, Waiter& waiter) {
        for (uint64_t round = 1; round <= kRounds; ++round) {
          const auto bytes = link.local.bytes.first(first_length(round) + round % 7);
          const auto has_landed = [&](size_t offset) { return std::atomic_ref{bytes[offset]} == round; };
          std::ranges::fill(bytes, 0);
          waiter.meet();
          waiter.until("waiting for the last byte", [&] { return has_landed(bytes.size() - 1); });
          // A quick look at all parts first, since a copy that is still under way would outrun a full one.
          for (size_t back = 1; back <= bytes.size(); back += back < 64 ? 1 : kPage)
            ASSERT_TRUE(has_landed(bytes.size() - back)) << back << " from the end, in round " << round;
          ASSERT_TRUE(holds(bytes, Bytes(bytes.size(), round))) << "round " << round;
          waiter.meet();
        }
      });
}

TEST_P(Ordering, ACompletedWriteIsSeenByAReadOnAnotherQp) {
  run(
      [](Link& link) {
        ibv_qp* other = link.connected_qp();
        for (uint64_t round = 0; round < kRounds; ++round) {
          const size_t length = first_length(round);
          const Undo resume = stop_target_if_wanted();
          write_of(link, 10 + round, 0, length).post(round % 2 == 0 ? link.qp : other);
          link.expect_completion();
          resume();
          Request{IBV_WR_RDMA_READ, {link.local.sge(kBytes, length)}, link.remote}.post(round % 2 == 0 ? other
                                                                                                       : link.qp);
          link.expect_completion();
          ASSERT_TRUE(holds(link.local.bytes.subspan(kBytes, length), pattern(10 + round, length)))
              << "round " << round;
        }
        link.meet();
      },
      [](Link& link, Waiter& waiter) { link.connected_qp(), waiter.meet(); });
}

TEST_P(Ordering, ACompletedWriteIsSeenByATargetThatIsToldOfItOutOfBand) {
  run(
      [](Link& link) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          Request write = write_of(link, 10 + round, 0, first_length(round));
          link.hear<char>();
          complete_all(link, round, {write});
          link.tell('w');
        }
      },
      [](Link& link, Waiter& waiter) {
        for (uint64_t round = 0; round < kRounds; ++round) {
          const Bytes expected = pattern(10 + round, first_length(round));
          link.tell('r');
          waiter.hear<char>();
          ASSERT_TRUE(holds(link.local.bytes.first(expected.size()), expected)) << "round " << round;
        }
      });
}

class Revocation : public Ordering {
 protected:
  using Revoke = std::function<void(const Link&, const Buffer&)>;
  static std::array<Revoke, 3> revocations() {
    return {[](const Link&, const Buffer& region) { MUST(ibv_dereg_mr(region.mr)); },
            [](const Link& link, const Buffer&) { MUST(move_to(link.qp, IBV_QPS_ERR)); },
            [](const Link& link, const Buffer&) { MUST(move_to(link.qp, IBV_QPS_RESET)); }};
  }
};
INSTANTIATE_TEST_SUITE_P(, Revocation,
                         testing::Values(Target{Habit::kPolls}, Target{Habit::kSleeps}, Target{Habit::kAlternates}),
                         testing::PrintToStringParamName());

TEST_P(Revocation, NoWriteOrAtomicLandsAfterTheTargetRevokes) {
  for (const size_t longest : {size_t{8}, kBytes / 2}) {
    for (const Revoke& revoke : revocations()) {
      run(
          [&](Link& link) {
            std::vector batch(6, write_of(link, 1, 0, 8));
            batch.push_back(Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {link.local.sge(kBytes, 8)}, link.remote}.operands(1));
            batch.push_back(write_of(link, 1, 0, longest, 8));
            link.meet();
            for (uint64_t round = 0; !link.has_news(); ++round) {
              post_all(link, round, batch);
              ibv_wc wc{};
              ASSERT_TRUE(eventually([&] { return ibv_poll_cq(link.cq, 1, &wc) == 1 || link.has_news(); }));
              if (wc.status != IBV_WC_SUCCESS) break;
            }
            link.hear<char>();
            for (ibv_wc wc{}; !link.has_news(0, 1ms);) ibv_poll_cq(link.cq, 1, &wc);
            link.meet();
          },
          [&](Link& link, Waiter& waiter) {
            const auto bytes = link.local.bytes.first(longest + 8);
            link.local.word(longest) = 0;
            waiter.meet();
            waiter.until("waiting for the stream", [&] { return link.local.word(longest) != 0; });
            revoke(link, link.local);
            std::ranges::fill(bytes, 0);
            link.tell('r');
            for (const auto end = std::chrono::steady_clock::now() + 5ms; std::chrono::steady_clock::now() < end;)
              waiter.pass_time();
            waiter.meet();
            EXPECT_TRUE(holds(bytes, Bytes(bytes.size())));
          });
    }
  }
}

TEST_P(Revocation, NoMessageLandsAfterTheReceiverRevokes) {
  for (const Revoke& revoke : revocations()) {
    run(
        [](Link& link) {
          link.meet();
          for (const size_t length : kLengths) Request{IBV_WR_SEND, {link.local.sge(0, length)}}.post(link.qp);
          for (size_t count = 0; count < kLengths.size(); ++count) link.expect_completion();
          link.meet();
        },
        [&](Link& link, Waiter& waiter) {
          size_t offset = 0;
          for (const size_t length : kLengths) receive(link.qp, {link.local.sge(offset, length)}), offset += length;
          waiter.meet(), waiter.meet();
          revoke(link, link.local);
          std::ranges::fill(link.local.bytes, 0);
          while (waiter.try_completion()) {
          }
          EXPECT_TRUE(holds(link.local.bytes, Bytes(2 * kBytes)));
        });
  }
}

TEST_P(Revocation, NoReadLandsAfterTheInitiatorRevokes) {
  for (const size_t length : {size_t{8}, kBytes / 2}) {
    for (const Revoke& revoke : revocations()) {
      run([&](Link& link) {
        Request read{IBV_WR_RDMA_READ, {link.local.sge(0, length)}, link.remote};
        read.post(link.qp);
        link.expect_completion();
        MUST(post_chain(link.qp, std::vector(8, read)).first);
        revoke(link, link.local);
        std::ranges::fill(link.local.bytes.first(length), 0);
        std::this_thread::sleep_for(2ms);
        for (ibv_wc wc{}; ibv_poll_cq(link.cq, 1, &wc) == 1;) {
        }
        EXPECT_TRUE(holds(link.local.bytes.first(length), Bytes(length)));
      });
    }
  }
}

}  // namespace
}  // namespace uroce::test
