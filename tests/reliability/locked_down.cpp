// Hosts that forbid things.
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <set>

#include "reliability/common.h"
#include "support/habits.h"

namespace uroce::test {
namespace {

void forbid_ipv6() {
  filter_calls({BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_socket, 0, 3),
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
                BPF_JUMP(BPF_JMP | BPF_JEQ, AF_INET6, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EAFNOSUPPORT)});
}

void in_each_mode(const std::function<void()>& restrict) {
  for (const auto& [name, value] :
       {std::pair{"UROCE_MEMORY", "share"}, {"UROCE_MEMORY", "copy"}, {"UROCE_TRANSPORT", "wire"}}) {
    SCOPED_TRACE(value);
    const auto body = working_after([&, name = name, value = value] { setenv(name, value, 1), restrict(); });
    run_processes({body, body});
  }
}

TEST(LockedDown, SeccompMayForbidReachingOtherProcesses) { in_each_mode(forbid_reaching_other_processes); }
TEST(LockedDown, TheKernelMayLackIpv6) { in_each_mode(forbid_ipv6); }

TEST(LockedDown, EachProcessMayHaveItsOwnPidNamespace) {
  const auto enter = [] {
    if (unshare(CLONE_NEWPID | CLONE_NEWNS) != 0) skip("namespaces cannot be made here");
    if (const pid_t inside = fork(); inside != 0) _exit(status_of(inside) == 0 ? 0 : 1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    MUST(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr));
    MUST(mount("proc", "/proc", "proc", 0, nullptr));
  };
  for (const char* memory : {"auto", "copy"}) {
    const auto body = working_after([&] { setenv("UROCE_MEMORY", memory, 1), enter(); });
    run_processes({body, body});
  }
}

constexpr uint64_t kBurst = 32;
constexpr size_t kDatagramBytes = 4096;
constexpr QpOptions kForBursts{.type = IBV_QPT_UD, .cap = {kBurst, 2 * kBurst, 1, 1, 0}};

void send_bursts(const Lines& lines) {
  const Side side{lines};
  const auto target = side.hear<QpAddress>();
  ibv_qp* qp = side.new_qp(kForBursts);
  side.connect(qp, {});
  auto datagram = Request{IBV_WR_SEND, {side.buffer(kDatagramBytes).sge(0, kDatagramBytes)}}.to(side.new_ah(target.gid),
                                                                                                target.qpn);
  while (side.hear<bool>()) {
    for (uint64_t i = 0; i < kBurst; ++i) datagram.post(qp);
    for (uint64_t i = 0; i < kBurst; ++i) side.expect_completion();
  }
}

// A round in which a sender in another PID namespace is stopped in its burst, and then a second one sends.
struct StoppedBurst {
  bool poll() {
    ibv_wc wc{};
    while (ibv_poll_cq(cq, 1, &wc) == 1) completions.push_back(wc);
    return completions.size() == 2 * kBurst;
  }

  ibv_cq* cq;
  std::vector<ibv_wc> completions;  // The first is the stopped sender's.
};

void with_hidden_sender(int rounds, const std::function<void(StoppedBurst&)>& while_stopped,
                        const std::function<void(const StoppedBurst&)>& afterwards) {
  const auto hidden_sender = [](const Lines& lines) {
    const pid_t inside = unshare(CLONE_NEWPID) == 0 ? fork() : -1;
    if (inside == 0) return prctl(PR_SET_PDEATHSIG, SIGKILL), send_bursts(lines);
    lines.tell(inside);
    _exit(inside < 0 || status_of(inside) == 0 ? 0 : 1);
  };
  const auto target = [&](const Lines& lines) {
    const Side side{lines};
    const auto hidden = side.hear<pid_t>(0);
    ibv_qp* qp = side.new_qp(kForBursts);
    side.connect(qp, {});
    // Slow copies make it likely that the sender is stopped within one.
    const Buffer inbox = side.buffer(2 * kDatagramBytes, kAllRights | IBV_ACCESS_ON_DEMAND);
    side.tell(side.address_of(qp), 1);
    if (hidden < 0) side.tell(false, 1), skip("namespaces cannot be made here");
    side.tell(side.address_of(qp), 0);
    for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
      for (uint64_t i = 0; i < 2 * kBurst; ++i) receive(qp, {inbox.sge(0, inbox.bytes.size())}, i);
      side.tell(true, 0);
      StoppedBurst burst{side.cq, {side.expect_completion(IBV_WC_SUCCESS, 0)}};
      const Undo resume = stop_process(hidden);
      side.tell(true, 1);
      while_stopped(burst);
      resume();
      ASSERT_TRUE(eventually([&] { return burst.poll(); }));
      afterwards(burst);
    }
    for (const size_t line : {0, 1}) side.tell(false, line);
  };
  run_processes({target, hidden_sender, send_bursts});
}

// From another PID namespace, a sender that is stopped for a moment looks like one that waits for a core.
TEST(LockedDown, DatagramsCompleteInOrderWhenASenderInAnotherPidNamespacePauses) {
  with_hidden_sender(
      10,
      [](StoppedBurst& burst) {
        for (const auto end = std::chrono::steady_clock::now() + 2 * kQuietTime;
             std::chrono::steady_clock::now() < end;)
          burst.poll();
      },
      [](const StoppedBurst& burst) { EXPECT_TRUE(std::ranges::is_sorted(burst.completions, {}, &ibv_wc::wr_id)); });
}

TEST(LockedDown, DatagramsGoOnWhenASenderInAnotherPidNamespaceStaysStopped) {
  with_hidden_sender(
      3,
      [](StoppedBurst& burst) {
        const auto is_others = [stopped = burst.completions[0].src_qp](const ibv_wc& wc) {
          return wc.src_qp != stopped;
        };
        EXPECT_TRUE(
            eventually([&] { return burst.poll(), std::ranges::count_if(burst.completions, is_others) == kBurst; }));
      },
      [](const StoppedBurst& burst) {
        std::set<uint64_t> receives;
        for (const ibv_wc& wc : burst.completions) receives.insert(wc.wr_id);
        EXPECT_EQ(receives.size(), 2 * kBurst);
      });
}

}  // namespace
}  // namespace uroce::test
