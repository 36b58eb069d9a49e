// The races that --strict names, each beside the correct program that it must leave alone.
#include "diagnostics/races.h"

#include <sys/wait.h>

namespace uroce::test {
namespace {

constexpr unsigned kFenced = IBV_SEND_SIGNALED | IBV_SEND_FENCE;

TEST(Races, TheResultOfAReadOrAtomicIsOverwritten) {
  for (const bool is_late : {false, true}) {
    for (const bool is_atomic : {false, true}) {
      run_pair(kStrict, [&](Pair& pair) {
        expect_found("fetch-buffer-changed",
                     {"request 7", is_atomic ? "while the ATOMIC_FETCH" : "while the RDMA_READ", "posted at"}, [&] {
                       (is_atomic ? pair.add(0, 0) : pair.read(0, 9000, 0)).id(7).post(pair.qp);
                       if (is_late) std::this_thread::sleep_for(kQuietTime);
                       ++pair.local.bytes[is_atomic ? 7 : 8999];
                       pair.complete();
                     });
      });
    }
  }
}

TEST(Races, AnUnsignalledSendIsOverwritten) {
  run_pair(kStrict, [](Pair& pair) {
    expect_found("send-buffer-changed", {"while the RDMA_WRITE was outstanding"}, [&] {
      pair.write(0, 64, 0).flags(0).post(pair.qp);
      ++pair.local.bytes[0];
      Request{IBV_WR_RDMA_WRITE}.post(pair.qp);
      pair.complete();
    });
  });
}

TEST(Races, AResultThatIsReadEarlyIsJunk) {
  run_pair(kStrict, [](Pair& pair) {
    bool saw_junk = false;
    for (int tries = 0; tries < 20 && !saw_junk; ++tries) {
      pair.read(0, 9000, 0).post(pair.qp);
      saw_junk = pair.local.copy(0, 9000) == Bytes(9000, 0xa5);
      pair.complete();
      ASSERT_TRUE(holds(pair.local.bytes.first(9000), pattern(2, 9000)));
    }
    EXPECT_TRUE(saw_junk);
    expect_nothing_said();
  });
}

TEST(Races, AReceiveHoldsJunkAndGetsBackWhatTheMessageLeaves) {
  run_pair(
      kStrict,
      [](Pair& pair) {
        pair.meet();
        pair.send(0, 13).post(pair.qp);
        pair.complete();
      },
      [](Pair& pair) {
        Bytes expected = pattern(2, kPairBytes);
        receive(pair.qp, {pair.local.sge(3, 200)});
        receive(pair.qp, {pair.local.sge(kPage, 200)}, 1);
        receive(pair.other_qp, {pair.local.sge(2 * kPage, 200)});
        EXPECT_EQ(pair.local.copy(3, 200), Bytes(200, 0xa5));
        pair.meet();
        pair.complete();
        MUST(move_to(pair.qp, IBV_QPS_ERR));
        pair.expect_completion(IBV_WC_WR_FLUSH_ERR, 1);
        MUST(ibv_destroy_qp(pair.other_qp));
        std::ranges::copy(pattern(1, 13), &expected[3]);
        EXPECT_TRUE(holds(pair.local.bytes, expected));
        expect_nothing_said();
      });
}

TEST(Races, AReceiveIsWrittenWhileItWaits) {
  run_pair(kStrict, [](Pair& pair) {
    receive(pair.qp, {pair.local.sge(0, 64)}, 5);
    pair.local.bytes[9] = 1;
    pair.expect_no_completion();
    expect_said("receive-buffer-changed", {"receive 5", "posted at"});
  });
}

// As programs do that have one buffer for everything, and post a receive only for immediate data or a last message.
TEST(Races, NoRequestMeetsTheJunkOfAReceive) {
  run_pair(
      kStrict,
      [](Pair& pair) {
        pair.meet();
        pair.read(kPage, 100, 0).post(pair.qp);
        pair.complete();
        EXPECT_TRUE(holds(pair.local.copy(kPage, 100), pattern(2, 100)));
        pair.local.put(0, Bytes(30, 0xa5));
        Request{IBV_WR_RDMA_WRITE_WITH_IMM, {pair.local.sge(0, 30)}, pair.remote + kPage}.post(pair.other_qp);
        pair.complete();
        const Buffer echoed = pair.buffer(64);
        echoed.put(0, pattern(3, 64));
        receive(pair.qp, {echoed.sge(0, 64)});
        Request{IBV_WR_SEND, {echoed.sge(0, 64)}}.flags(IBV_SEND_SIGNALED | IBV_SEND_INLINE).post(pair.qp);
        pair.complete();
      },
      [](Pair& pair) {
        Bytes expected = pattern(2, kPairBytes);
        receive(pair.qp, {pair.local.sge(0, 100)});
        receive(pair.other_qp, {pair.local.sge(kPage, 100)});
        pair.meet();
        pair.complete(2);
        std::ranges::copy(pattern(3, 64), expected.begin());
        std::fill_n(&expected[kPage], 30, 0xa5);
        EXPECT_TRUE(holds(pair.local.bytes, expected));
        expect_nothing_said();
      });
}

struct Dependency {
  const char* name;
  std::function<Request(const Pair&)> earlier;
  std::function<Request(const Pair&)> later;
  const char* words;
};
void PrintTo(const Dependency& dependency, std::ostream* out) { *out << dependency.name; }

Request read_of(const Pair& pair) { return pair.read(0, 512, 0); }

class RacesOfOneQp : public testing::TestWithParam<Dependency> {};
INSTANTIATE_TEST_SUITE_P(
    , RacesOfOneQp,
    testing::Values(
        Dependency{"WriteOverRead", read_of, [](const Pair& pair) { return pair.write(kPage, 8, 504); },
                   "changes 8 bytes"},
        Dependency{"AtomicOverRead", read_of, [](const Pair& pair) { return pair.add(kPage, 8); }, "changes 8 bytes"},
        Dependency{"WriteFromRead", read_of, [](const Pair& pair) { return pair.write(500, 64, kPage); },
                   "sends 12 bytes"},
        Dependency{"SendFromRead", read_of, [](const Pair& pair) { return pair.send(0, 64); }, "sends 64 bytes"},
        Dependency{"SendFromAtomic", [](const Pair& pair) { return pair.add(0, 0); },
                   [](const Pair& pair) { return pair.send(0, 8); }, "sends 8 bytes"}),
    testing::PrintToStringParamName());

TEST_P(RacesOfOneQp, NeedAFenceOrACompletion) {
  run_pair(
      kStrict,
      [](Pair& pair) {
        const Dependency& dependency = GetParam();
        pair.meet();
        dependency.earlier(pair).post(pair.qp);
        dependency.later(pair).flags(kFenced).post(pair.qp);
        pair.complete(2);
        dependency.earlier(pair).post(pair.qp);
        Request{IBV_WR_RDMA_WRITE}.flags(IBV_SEND_FENCE).post(pair.qp);
        dependency.later(pair).post(pair.qp);
        pair.complete(2);
        dependency.earlier(pair).post(pair.qp);
        pair.complete();
        dependency.later(pair).post(pair.qp);
        pair.complete();
        expect_nothing_said();

        dependency.earlier(pair).id(1).flags(0).post(pair.qp);
        std::this_thread::sleep_for(kQuietTime);
        dependency.later(pair).id(2).post(pair.qp);
        pair.complete();
        expect_said("missing-fence",
                    {" 2 on QP", "may overtake", " 1 on QP", dependency.words, "IBV_SEND_FENCE", "was posted at"});
      },
      [](Pair& pair) {
        for (size_t slot = 0; slot < 4; ++slot) receive(pair.qp, {pair.local.sge((8 + slot) * kPage, 64)});
        pair.meet();
      });
}

TEST(Races, AKeyIsInvalidatedBehindItsRead) {
  run_pair(kStrict, [](Pair& pair) {
    pair.read(0, 512, 0).post(pair.qp);
    Request{IBV_WR_SEND_WITH_INV}.immediate(pair.remote.rkey).post(pair.qp);
    expect_said("missing-fence", {"invalidates rkey"});
  });
}

class RacesOfTwoQps : public testing::TestWithParam<Dependency> {};
INSTANTIATE_TEST_SUITE_P(
    , RacesOfTwoQps,
    testing::Values(Dependency{"TwoWrites", [](const Pair& pair) { return pair.write(0, 8, 0); },
                               [](const Pair& pair) { return pair.write(8, 8, 0); }, "writes 8 remote bytes"},
                    Dependency{"ReadOfWrite", [](const Pair& pair) { return pair.write(kPage, 64, 500); }, read_of,
                               "reads 12 remote bytes"},
                    Dependency{"AtomicInRead", read_of, [](const Pair& pair) { return pair.add(kPage, 8); },
                               "writes 8 remote bytes"},
                    Dependency{"TwoReadsToOnePlace", read_of,
                               [](const Pair& pair) { return pair.read(256, 512, kPage); }, "writes 256 local bytes"},
                    Dependency{"WriteFromRead", read_of, [](const Pair& pair) { return pair.write(0, 64, kPage); },
                               "reads 64 local bytes"}),
    testing::PrintToStringParamName());

TEST_P(RacesOfTwoQps, NeedACompletion) {
  run_pair(kStrict, [](Pair& pair) {
    const Dependency& dependency = GetParam();
    dependency.earlier(pair).post(pair.qp);
    pair.complete();
    dependency.later(pair).post(pair.other_qp);
    pair.complete();
    expect_nothing_said();
    expect_found("unordered-access", {"races with", dependency.words}, [&] {
      dependency.earlier(pair).post(pair.qp);
      dependency.later(pair).flags(kFenced).post(pair.other_qp);
      pair.complete(2);
    });
  });
}

TEST(Races, QpsMayShareAWordAndReadTheSameBytes) {
  run_pair(kStrict, [](Pair& pair) {
    for (ibv_qp* qp : {pair.qp, pair.other_qp}) {
      const size_t own = qp == pair.qp ? kPage : 2 * kPage;
      pair.add(0, 0).post(qp);
      pair.read(own, 8, 0).post(qp);
      pair.read(own + 8, 512, kPage).post(qp);
      pair.write(3 * kPage, 512, own + 4 * kPage).post(qp);
    }
    pair.complete(8);
    expect_nothing_said();
  });
}

// A short message on one QP overtakes a long WRITE on another, and its receiver takes the bytes for its own.
TEST(Races, TheTargetWritesWhatAWriteHasYetToReach) {
  if (is_on_wire()) GTEST_SKIP() << "only through shared memory can an initiator look at its target's bytes";
  constexpr size_t kLong = 2 << 20;  // As long in flight as any request is.
  run_pair(
      kStrict,
      [](Pair& pair) {
        const Buffer source = pair.buffer(kLong);
        const auto target = pair.swap(Remote{});
        // A target that gets no core while the WRITE is in flight has no race to be found.
        EXPECT_TRUE(eventually([&] {
          pair.swap(true);
          Request{IBV_WR_RDMA_WRITE, {source.sge(0, kLong)}, target}.id(3).post(pair.qp);
          Request{IBV_WR_SEND}.post(pair.other_qp);
          pair.complete(2);
          return was_said("remote-buffer-changed");
        }));
        pair.swap(false);
        expect_said("remote-buffer-changed", {"RDMA_WRITE 3", "races with its target"});
      },
      [](Pair& pair) {
        const Buffer target = pair.buffer(kLong);
        pair.swap(target.remote());
        for (receive(pair.other_qp, {}); pair.swap(true); receive(pair.other_qp, {})) {
          ibv_wc wc{};
          for (const auto end = std::chrono::steady_clock::now() + kPatience; ibv_poll_cq(pair.cq, 1, &wc) == 0;)
            ASSERT_LT(std::chrono::steady_clock::now(), end);
          ++target.bytes[0];
        }
      });
}

TEST(Races, AWordFollowsDataIntoARelaxedRegion) {
  run_configured(kStrict, {[](Side& side) {
                   ibv_qp* qp = connected_to_itself(side);
                   for (const unsigned relaxed : {0U, unsigned{IBV_ACCESS_RELAXED_ORDERING}}) {
                     expect_nothing_said();
                     const Buffer buffer = side.buffer(kPage, kReadWrite | relaxed);
                     Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, 512)}, buffer.remote() + 1024}.post(qp);
                     Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, 8)}, buffer.remote() + 2048}.post(qp);
                     side.expect_completion();
                     side.expect_completion();
                   }
                   expect_said("relaxed-flag", {"note[", "IBV_ACCESS_RELAXED_ORDERING"});
                 }});
}

TEST(Races, APageIsPartlyRegisteredAcrossAFork) {
  run_configured(kStrict, {[](Side& side) {
                   const auto fork_and_wait = [] {
                     if (fork() == 0) _exit(0);
                     wait(nullptr);
                   };
                   const Buffer half = side.registered(map_pages(kPage).first(kPage / 2));
                   fork_and_wait();
                   MUST(ibv_fork_init());
                   MUST(ibv_dereg_mr(half.mr));
                   side.registered(map_pages(2 * kPage));
                   fork_and_wait();
                   expect_nothing_said();
                   side.registered(half.bytes);
                   fork_and_wait();
                   expect_said("fork-shared-page", {"2048 other bytes", "registered at", "forked at"});
                 }});
}

}  // namespace
}  // namespace uroce::test
