// Fork handlers, threads that leave in any order, and what closing the last device gives back.
#include <sys/prctl.h>

#include <future>
#include <mutex>
#include <set>

#include "reliability/transfers.h"
#include "support/trials.h"

namespace uroce::test {
namespace {

// The side must have no other objects.
void close_device(const Side& side) {
  MUST(ibv_destroy_cq(side.cq));
  MUST(ibv_dealloc_pd(side.pd));
  MUST(ibv_close_device(side.context));
}

void close_device(const Link& link) {
  MUST(ibv_destroy_qp(link.qp));
  MUST(ibv_dereg_mr(link.local.mr));
  close_device(static_cast<const Side&>(link));
}

void use_and_release(const Side& side) {
  const Buffer buffer = side.registered(map_pages(4 * kPage));
  ibv_qp* qp = connected_to_itself(side);
  expect_loopback(side, qp, buffer);
  MUST(ibv_destroy_qp(qp));
  MUST(ibv_dereg_mr(buffer.mr));
}

// Handlers run in the order of their installation, or its reverse, so the program's may be inside ours or outside.
void with_fork_handlers(void (*prepare)(), void (*parent)(), void (*child)(), const SideBody& body) {
  for (const bool before_opening : {true, false}) {
    run_processes({[&](const Lines& lines) {
      limit_time();
      if (before_opening) MUST(pthread_atfork(prepare, parent, child));
      Side side{lines};
      if (!before_opening) MUST(pthread_atfork(prepare, parent, child));
      body(side);
    }});
  }
}

TEST(ForkHandlers, MayTakeALockThatAnotherThreadHoldsAroundVerbs) {
  static std::mutex library;
  const auto unlock = [] { library.unlock(); };
  with_fork_handlers([] { library.lock(); }, unlock, unlock,
                     [](Side& side) {
                       const std::jthread user{[&](const std::stop_token& stop) {
                         for (; !stop.stop_requested(); std::this_thread::sleep_for(50us)) {
                           const std::lock_guard held{library};
                           std::this_thread::sleep_for(100us);
                           use_and_release(side);
                         }
                       }};
                       for (int round = 0; round < 30; ++round) ASSERT_EQ(in_child([] {}), 0);
                     });
}

TEST(ForkHandlers, MayCallVerbsInTheParent) {
  static const Side* opened;
  static int calls;
  const auto use = [] { use_and_release(*opened), ++calls; };
  with_fork_handlers(use, use, nullptr, [](Side& side) {
    opened = &side;
    for (int round = 0; round < 3; ++round) EXPECT_EQ(in_child([] {}), 0);
    EXPECT_EQ(calls, 6);
  });
}

TEST(ForkHandlers, MayOpenTheDeviceAfreshInTheChild) {
  static const Side* fresh;
  with_fork_handlers(
      nullptr, nullptr, [] { fresh = new Side{Lines{{}}}; },
      [](Side& side) {
        EXPECT_EQ(in_child([] { use_and_release(*MUST(fresh)); }), 0);
        use_and_release(side);
      });
}

TEST(ForkHandlers, AChildUsesTheDeviceThoughAnotherThreadWasInAVerb) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer's allocator may be locked at the fork";
  alone([](Side& side) {
    const std::jthread user{[&](const std::stop_token& stop) {
      while (!stop.stop_requested()) use_and_release(side);
    }};
    for (int round = 0; round < 10; ++round) ASSERT_EQ(in_child([] { use_and_release(Side{Lines{{}}}); }), 0);
  });
}

// The wait status of a process whose main thread runs `first` and leaves, as by pthread_exit. `second`, if there is
// one, then runs in another thread. The fork is from a fresh thread, whose stack has no frame of the test to unwind.
int after_main_thread(const Undo& first, const Undo& second = {}) {
  pid_t child = 0;
  std::fflush(nullptr);
  std::thread{[&] {
    if (const pid_t forked = fork(); forked != 0) return void(child = forked);
    EXPECT_NO_THROW(first());
    if (testing::Test::HasFailure()) exit_with_verdict();
    if (!second) return;
    std::thread{[&second] {
      EXPECT_TRUE(eventually([] { return run_state_of(getpid()) == 'Z'; }));
      try {
        second();
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
      if (testing::Test::HasFailure()) exit_with_verdict();
    }}.detach();
  }}.join();
  return status_in_time(child);
}

class ThreadExits : public testing::Test {
  void SetUp() override {
    if (is_sanitized()) GTEST_SKIP() << "the sanitizer needs the main thread";
  }
};

// Once the main thread has left, the process's id no longer leads to its memory.
TEST_F(ThreadExits, TheMainThreadMayLeaveAtAnyStage) {
  for (const int steps_before : {0, 1, 2}) {
    SCOPED_TRACE(steps_before);
    run_processes({[&](const Lines& lines) {
                     std::optional<Side> side;
                     std::optional<Link> link;
                     const auto advance_to = [&](int steps) {
                       if (steps > 0 && !side) side.emplace(lines);
                       if (steps > 1 && !link) link = link_over(*side), expect_transfers_both_ways(*link);
                     };
                     EXPECT_EQ(after_main_thread([&] { advance_to(steps_before); },
                                                 [&] {
                                                   advance_to(2);
                                                   make_transfers(*link);
                                                   serve_transfers(*link, Habit::kSleeps);
                                                   exit_with_verdict();
                                                 }),
                               0);
                   },
                   [](const Lines& lines) {
                     const Side side{lines};
                     const Link link = link_over(side);
                     answer_transfers_both_ways(link), answer_transfers_both_ways(link);
                   }});
  }
}

TEST_F(ThreadExits, EachStepMayBeTakenByAThreadThatThenLeaves) {
  run_processes({[](const Lines& lines) {
                   const auto in_thread = [](const Undo& step) { std::async(std::launch::async, step).get(); };
                   std::optional<Side> side;
                   std::optional<Link> link;
                   in_thread([&] { side.emplace(lines); });
                   in_thread([&] { link = link_over(side.value()); });
                   in_thread([&] { make_transfers(link.value()); });
                   in_thread([&] { serve_transfers(link.value(), Habit::kPolls); });
                   serve_transfers(link.value(), Habit::kSleeps);
                   in_thread([&] { close_device(link.value()); });
                 },
                 [](const Lines& lines) {
                   const Side side{lines};
                   const Link link = link_over(side);
                   answer_transfers_both_ways(link), make_transfers(link);
                 }});
}

TEST_F(ThreadExits, TheLastEndsAProcessThatHasClosedItsDevice) {
  const Undo open_and_close = [] {
    const Side side{Lines{{}}};
    use_and_release(side);
    close_device(side);
  };
  EXPECT_EQ(after_main_thread(open_and_close), 0);
  EXPECT_EQ(after_main_thread([] {}, open_and_close), 0);
}

TEST_F(ThreadExits, TheLastEndsAProcessWhoseDeviceIsStillOpen) {
  const Undo leave_open = [] { use_and_release(Side{Lines{{}}}); };
  ASSERT_EQ(after_main_thread(leave_open), 0);
  EXPECT_EQ(after_main_thread(leave_open, [] {}), 0);
}

// The number of threads, and what each descriptor is. The log of explanations belongs to no device.
std::pair<long, std::multiset<std::string>> holdings() {
  std::multiset<std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    std::error_code closed_meanwhile;
    const std::string file = std::filesystem::read_symlink(entry, closed_meanwhile);
    if (!file.starts_with("/memfd:explanations")) files.insert(file);
  }
  return {std::distance(std::filesystem::directory_iterator{"/proc/self/task"}, {}), files};
}

// The kernel may list a thread for a moment after it was joined.
void expect_holdings(const std::pair<long, std::multiset<std::string>>& expected) {
  eventually([&] { return holdings().first == expected.first; });
  EXPECT_EQ(holdings(), expected);
}

TEST(Closing, TheLastDeviceGivesBackTheThreadAndTheDescriptorsEachTime) {
  constexpr int kRounds = 3;
  run_processes({[](const Lines& lines) {
                   const auto before = holdings();
                   for (int round = 0; round < kRounds && !testing::Test::HasFailure(); ++round) {
                     const Link link = link_over(Side{lines});
                     expect_transfers_both_ways(link);
                     close_device(link);
                     expect_holdings(before);
                   }
                 },
                 [](const Lines& lines) {
                   const Side side{lines};
                   for (int round = 0; round < kRounds; ++round) answer_transfers_both_ways(link_over(side));
                 }});
}

TEST(Closing, GivesThemBackThoughObjectsWereLeft) {
  run_processes({[](const Lines& lines) {
    const auto before = holdings();
    const Side side{lines};
    expect_loopback(side, connected_to_itself(side), side.buffer(kLinkBytes));
    MUST(ibv_close_device(side.context));
    expect_holdings(before);
    use_and_release(Side{lines});
  }});
}

TEST(Closing, OneOfTwoContextsLeavesTheOtherWorking) {
  run_processes({[](const Lines& lines) {
                   const Side first{lines};
                   const Link link = link_over(Side{lines});
                   use_and_release(first);
                   close_device(first);
                   expect_transfers_both_ways(link);
                 },
                 be_transfer_peer});
}

TEST(Closing, AndReopeningLetsNoOldConnectionReachTheNewOne) {
  run_processes({[](const Lines& lines) {
                   const Link old = link_over(Side{lines});
                   serve_transfers(old);
                   close_device(old);
                   const Link fresh = link_over(Side{lines}, old.local.bytes);
                   fresh.local.put(0, kTargetsBytes);
                   Waiter waiter{fresh, Habit::kAlternates};
                   waiter.meet(), waiter.meet();
                   EXPECT_TRUE(holds(fresh.local.bytes, kTargetsBytes));
                   serve_transfers(fresh);
                 },
                 [](const Lines& lines) {
                   const Side side{lines};
                   const Link old = link_over(side, Memory::kPrivate, {.timeout = 13, .retries = 3});
                   make_transfers(old);
                   const Link fresh = link_over(side);
                   old.local.put(0, kInitiatorsBytes);
                   side.meet();
                   Request{IBV_WR_RDMA_WRITE, {old.local.sge(0, 8)}, old.remote}.post(old.qp);
                   side.expect_completion(IBV_WC_RETRY_EXC_ERR);
                   side.meet();
                   make_transfers(fresh);
                 }});
}

// More processes than may have the device open at once, of which each stays after closing it.
TEST(Closing, GivesBackThePeerId) {
  constexpr size_t kProcesses = 260;
  run_processes({[](const Lines&) {
    std::array<int, 2> verdicts{};
    MUST(pipe(verdicts.data()));
    for (size_t count = 0; count < kProcesses; ++count) {
      if (fork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        EXPECT_NO_THROW({
          const Side side{Lines{{}}};
          MUST(ibv_destroy_qp(side.new_qp()));
          close_device(side);
        });
        if (write(verdicts[1], testing::Test::HasFailure() ? "n" : "y", 1) == 1) pause();
        _exit(1);
      }
      char verdict = 0;
      ASSERT_TRUE(is_readable(verdicts[0], kPatience) && read(verdicts[0], &verdict, 1) == 1);
      ASSERT_EQ(verdict, 'y') << "process " << count;
    }
  }});
}

}  // namespace
}  // namespace uroce::test
