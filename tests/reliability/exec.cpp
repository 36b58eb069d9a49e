// After exec, a process has the same id and may have memory at the same address. No peer may reach it.
#include <csignal>

#include "reliability/transfers.h"

namespace uroce::test {
namespace {

constexpr const char* kStoppedPeer = "TEST_STOPPED_PEER";
constexpr QpOptions kSoonGivesUp{.cap = {64, 1, 16, 1, 0}, .timeout = 11, .retries = 1};

sigset_t only_sigusr1() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGUSR1);
  return set;
}

// Stops the peer wherever it is, and runs the current test again as a new program.
void exec_beside(pid_t peer, const Undo& last_act) {
  const sigset_t done = only_sigusr1();
  MUST(pthread_sigmask(SIG_BLOCK, &done, nullptr));
  setenv(kStoppedPeer, std::to_string(peer).c_str(), 1);
  const std::string filter =
      std::string{"--gtest_filter=Exec."} + testing::UnitTest::GetInstance()->current_test_info()->name();
  stop_process(peer);
  last_act();
  MUST(execl("/proc/self/exe", "new-program", filter.c_str(), "--gtest_brief=1", nullptr));
}

// In the new program, never returns: it maps the old one's address, and lets the peer go on until it gives up.
void watch_if_new_program(bool registers) {
  const char* peer = std::getenv(kStoppedPeer);
  if (peer == nullptr) return;
  const auto memory = map_apart(kTransferBytes);
  if (registers) {
    const Side side{Lines{{}}};
    side.registered(memory);
    side.to_init(side.new_qp());
  }
  MUST(kill(std::stoi(peer), SIGCONT));
  const sigset_t done = only_sigusr1();
  const timespec patience{kPatience.count(), 0};
  EXPECT_EQ(sigtimedwait(&done, nullptr, &patience), SIGUSR1);
  EXPECT_TRUE(holds(memory, Bytes(kTransferBytes)));
  exit_with_verdict();
}

// With many SGEs, the initiator is likely to be stopped between two copies of one request.
std::vector<Request> stream_of(const Link& link, int round) {
  if (round % 4 == 0) return std::vector(8, request_for(link, {IBV_WR_RDMA_WRITE, 8}));
  if (round % 4 == 1) return std::vector(8, request_for(link, {IBV_WR_ATOMIC_FETCH_AND_ADD, 8}));
  return {Request{IBV_WR_RDMA_WRITE, std::vector(16, link.local.sge(0, kTransferBytes / 16)), link.remote}};
}

void expect_no_stray_write(bool registers) {
  watch_if_new_program(registers);
  for (int round = 0; round < (is_soaking() ? 200 : 8); ++round) {
    run_sides({[&](Side& side) {
                 const Link link = link_over(side, Memory::kPrivate, kSoonGivesUp);
                 const auto initiator = side.swap(getpid());
                 Waiter waiter{side, kHabits.at(round % kHabits.size())};
                 waiter.until("waiting for the stream", [&] { return link.local.word(0) != 0; });
                 exec_beside(initiator, [] {});
               },
               [&](Side& side) {
                 const Link link = link_over(side, Memory::kPrivate, kSoonGivesUp);
                 link.local.put(0, kInitiatorsBytes);
                 const auto target = side.swap(getpid());
                 const std::vector<Request> stream = stream_of(link, round);
                 ibv_wc_status status = IBV_WC_SUCCESS;
                 while (status == IBV_WC_SUCCESS) {
                   MUST(post_chain(link.qp, stream).first);
                   for (size_t left = stream.size(); left > 0 && status == IBV_WC_SUCCESS; --left)
                     status = side.completion().status;
                 }
                 EXPECT_EQ(status, IBV_WC_RETRY_EXC_ERR);
                 kill(target, SIGUSR1);
               }});
  }
}

TEST(Exec, OfATargetLetsNoRequestReachTheNewProgram) { expect_no_stray_write(false); }
TEST(Exec, OfATargetLetsNoRequestReachANewProgramThatRegistersTheSameAddress) { expect_no_stray_write(true); }

TEST(Exec, OfAnInitiatorLetsNoResponseReachTheNewProgram) {
  watch_if_new_program(false);
  for (const size_t length : {size_t{8}, size_t{3000}, kTransferBytes}) {
    run_sides({[&](Side& side) {
                 const Link link = link_over(side);
                 const auto target = side.swap(getpid());
                 Request read = request_for(link, {IBV_WR_RDMA_READ, length});
                 for (int count = 0; count < 20; ++count) read.post(link.qp), side.expect_completion();
                 exec_beside(target, [&] { MUST(post_chain(link.qp, std::vector(8, read)).first); });
               },
               [](Side& side) {
                 static std::atomic<bool> continued;
                 std::signal(SIGCONT, [](int) { continued = true; });
                 link_over(side).local.put(0, kTargetsBytes);
                 const auto initiator = side.swap(getpid());
                 Waiter waiter{side, Habit::kPolls};
                 waiter.until("waiting to be stopped and continued", [] { return continued.load(); });
                 const auto end = std::chrono::steady_clock::now() + kQuietTime;
                 waiter.until("polling", [&] { return std::chrono::steady_clock::now() > end; });
                 kill(initiator, SIGUSR1);
               }});
  }
}

}  // namespace
}  // namespace uroce::test
