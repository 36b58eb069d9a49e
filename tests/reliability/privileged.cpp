// What latency-minded programs do with their privileges: lock all memory, and spin at a real-time priority.
#include "reliability/transfers.h"

namespace uroce::test {
namespace {

constexpr size_t kMostLocked = 256 << 20;

void require_room_to_lock() {
  const rlimit unlimited{RLIM_INFINITY, RLIM_INFINITY};
  setrlimit(RLIMIT_MEMLOCK, &unlimited);
  const auto probe = map_pages(kMostLocked);
  if (mlock2(probe.data(), probe.size(), MLOCK_ONFAULT) != 0) skip("little memory may be locked here");
  MUST(munmap(probe.data(), probe.size()));
}

size_t resident_bytes(pid_t process) {
  size_t pages = 0;
  std::ifstream{"/proc/" + std::to_string(process) + "/statm"} >> pages >> pages;
  return pages * kPage;
}

// The third process watches the first, and kills it before it can take much of the machine's memory.
TEST(Privileged, LockingAllMemoryLocksLittleOfOurs) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer ignores mlockall";
  for (const bool before_opening : {true, false}) {
    run_processes({[&](const Lines& lines) {
                     require_room_to_lock();
                     lines.tell(getpid(), 1);
                     if (before_opening) MUST(mlockall(MCL_CURRENT | MCL_FUTURE));
                     const Link link = link_over(Side{lines});
                     if (!before_opening) MUST(mlockall(MCL_CURRENT | MCL_FUTURE));
                     expect_transfers_both_ways(link);
                     EXPECT_LT(resident_bytes(getpid()), kMostLocked);
                   },
                   be_transfer_peer,
                   [](const Lines& lines) {
                     const auto locker = lines.hear<pid_t>();
                     while (!lines.has_news(0, 1ms)) {
                       if (resident_bytes(locker) < 2 * kMostLocked) continue;
                       kill(locker, SIGKILL);
                       FAIL() << "it has locked more than " << 2 * kMostLocked << " bytes";
                     }
                   }});
  }
}

// Threads that we start inherit the core and the priority, and so never run.
TEST(Privileged, ARealTimeTargetThatSpinsOnItsMemoryAnswers) {
  cpu_set_t allowed;
  MUST(sched_getaffinity(0, sizeof allowed, &allowed));
  if (CPU_COUNT(&allowed) < 2) GTEST_SKIP() << "the initiator needs a core of its own";
  const int spinners_core = sched_getcpu();
  constexpr std::array kOpcodes{IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_WRITE, IBV_WR_ATOMIC_CMP_AND_SWP};
  run_processes({[&](const Lines& lines) {
                   CPU_CLR(spinners_core, &allowed);
                   MUST(sched_setaffinity(0, sizeof allowed, &allowed));
                   const Link link = link_over(Side{lines});
                   for (const ibv_wr_opcode opcode : kOpcodes) {
                     link.local.put(0, kInitiatorsBytes);
                     link.hear<char>();
                     request_for(link, {opcode, 8}).post(link.qp);
                     link.expect_completion();
                   }
                   link.tell('d');
                 },
                 [&](const Lines& lines) {
                   CPU_ZERO(&allowed);
                   CPU_SET(spinners_core, &allowed);
                   MUST(sched_setaffinity(0, sizeof allowed, &allowed));
                   const sched_param priority{1};
                   if (sched_setscheduler(0, SCHED_FIFO, &priority) != 0)
                     skip("real-time priority is not allowed here");
                   const Link link = link_over(Side{lines}, Memory::kPartOfAPage);
                   for (size_t count = 0; count < kOpcodes.size(); ++count) {
                     link.local.word(0) = first_word(kTargetsBytes);
                     link.tell('s');
                     // Short, since this starves everything else on the core.
                     const auto deadline = std::chrono::steady_clock::now() + kPatience / 4;
                     while (link.local.word(0) != first_word(kInitiatorsBytes))
                       ASSERT_LT(std::chrono::steady_clock::now(), deadline) << "request " << count;
                   }
                   link.hear<char>();
                 }});
}

}  // namespace
}  // namespace uroce::test
