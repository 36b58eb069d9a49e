// Atomics of several processes on one word stay exact, whoever carries each out and whoever stops or dies.
#include "reliability/transfers.h"
#include "support/trials.h"

namespace uroce::test {
namespace {

constexpr size_t kAdders = 3;
constexpr uint64_t kAtOnce = 4;

// How many ones were added, and the sum of the values that they found.
struct Added {
  uint64_t count = 0;
  uint64_t found = 0;
  void operator+=(const Added& more) { count += more.count, found += more.found; }
};

// Several by fetch-and-add, then a try at one more by compare-and-swap.
Added add_some(const Side& side, ibv_qp* qp, const Buffer& results, Remote counter) {
  Added added{kAtOnce, 0};
  for (size_t slot = 0; slot < kAtOnce; ++slot)
    Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {results.sge(8 * slot, 8)}, counter}.operands(1).post(qp);
  for (size_t slot = 0; slot < kAtOnce; ++slot) {
    if (side.completion(qp->send_cq).status != IBV_WC_SUCCESS) throw std::runtime_error("an atomic failed");
    added.found += results.word(8 * slot);
  }
  const uint64_t guess = results.word(8 * (kAtOnce - 1)) + 1;
  Request{IBV_WR_ATOMIC_CMP_AND_SWP, {results.sge(0, 8)}, counter}.operands(guess, guess + 1).post(qp);
  EXPECT_EQ(side.completion(qp->send_cq).status, IBV_WC_SUCCESS);
  if (results.word(0) == guess) added += {1, guess};
  return added;
}

// Adds until it is told to end.
void be_adder(Side& side) {
  ibv_qp* qp = side.connected_qp();
  const Buffer results = side.buffer(8 * kAtOnce);
  const auto counter = side.hear<Remote>();
  Added added = add_some(side, qp, results, counter);
  side.tell(getpid());
  while (!side.has_news()) added += add_some(side, qp, results, counter);
  side.swap(added);
}

using Adders = std::array<pid_t, kAdders>;

// Returns once all are adding.
Adders start_adders(const Side& side, const Buffer& counter) {
  add_idle_thread();
  Adders adders{};
  for (size_t line = 0; line < kAdders; ++line) side.connected_qp({}, line);
  for (size_t line = 0; line < kAdders; ++line) side.tell(counter.remote(), line);
  for (size_t line = 0; line < kAdders; ++line) adders.at(line) = side.hear<pid_t>(line);
  return adders;
}

void await_more(Waiter& waiter, const Buffer& counter) {
  const uint64_t goal = counter.word(0) + 100;
  waiter.until("waiting for the adders", [&] { return counter.word(0) >= goal; });
}

// Each value from 0 on was found exactly once.
void expect_exact(const Side& side, const Buffer& counter, Added added) {
  for (size_t line = 0; line < kAdders; ++line) added += side.swap(Added{}, line);
  EXPECT_EQ(counter.word(0), added.count);
  EXPECT_EQ(added.found, added.count * (added.count - 1) / 2);
}

void with_adders(const SideBody& owner) { run_sides({owner, be_adder, be_adder, be_adder}); }

TEST(Counters, StayExactWhileTheirOwnerAddsToo) {
  for (const Memory memory : {Memory::kPrivate, Memory::kMemfd}) {
    for (const Habit habit : kHabits) {
      SCOPED_TRACE(testing::PrintToString(std::pair{memory, habit}));
      with_adders([&](Side& side) {
        const Buffer counter = side.registered(allocate(memory, 8));
        start_adders(side, counter);
        const Buffer results = side.buffer(8 * kAtOnce);
        ibv_qp* qp = connected_to_itself(side, {.cq = side.new_cq()});
        Waiter waiter{side, habit};
        Added added;
        for (int round = 0; round < 10; ++round) {
          for (int count = 0; count < 50; ++count) added += add_some(side, qp, results, counter.remote());
          await_more(waiter, counter);
        }
        expect_exact(side, counter, added);
      });
    }
  }
}

TEST(Counters, StayExactWhileAddersAreStoppedAndContinued) {
  with_adders([](Side& side) {
    const Buffer counter = side.buffer(8);
    const Adders adders = start_adders(side, counter);
    Waiter waiter{side, Habit::kAlternates};
    for (size_t round = 0; round < 15; ++round) {
      const Undo resume = stop_process(adders.at(round % kAdders));
      for (int count = 0; count < 5; ++count) waiter.pass_time();
      resume();
      await_more(waiter, counter);
    }
    expect_exact(side, counter, {});
  });
}

// It may die between reading the word and writing it.
TEST(Counters, GoOnAfterAnAdderIsKilled) {
  for (int round = 0; round < (is_soaking() ? 100 : 4); ++round) {
    with_adders([](Side& side) {
      const Buffer counter = side.buffer(8);
      const Adders adders = start_adders(side, counter);
      Waiter waiter{side, Habit::kSleeps};
      for (size_t line = 1; line < kAdders; ++line) {
        MUST(kill(adders.at(line), SIGKILL));
        side.await_end(line);
        await_more(waiter, counter);
      }
      const Added survivors = side.swap(Added{});
      EXPECT_GE(counter.word(0), survivors.count + 2 * kAtOnce);
    });
  }
}

}  // namespace
}  // namespace uroce::test
