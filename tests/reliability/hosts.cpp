// Hosts that forbid things, or run out of them, and other users.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "reliability/common.h"

namespace uroce::test {
namespace {

void filter_calls(std::vector<sock_filter> code) {
  code.insert(code.begin(), BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)));
  code.push_back(BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW));
  const sock_fprog filter{static_cast<unsigned short>(code.size()), code.data()};
  MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

void forbid_reaching_other_processes() {
  std::vector<sock_filter> code;
  for (const uint32_t call : {SYS_process_vm_readv, SYS_process_vm_writev, SYS_userfaultfd, SYS_pidfd_getfd}) {
    code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1));
    code.push_back(BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM));
  }
  filter_calls(code);
}

void forbid_ipv6() {
  filter_calls({BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_socket, 0, 3),
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
                BPF_JUMP(BPF_JMP | BPF_JEQ, AF_INET6, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EAFNOSUPPORT)});
}

void on_each_tier(const std::function<void()>& restrict) {
  for (const auto& [name, value] :
       {std::pair{"UROCE_MEMORY", "share"}, {"UROCE_MEMORY", "copy"}, {"UROCE_TRANSPORT", "wire"}}) {
    SCOPED_TRACE(value);
    const auto body = working_after([&, name = name, value = value] { setenv(name, value, 1), restrict(); });
    run_processes({body, body});
  }
}

TEST(LockedDown, SeccompMayForbidReachingOtherProcesses) { on_each_tier(forbid_reaching_other_processes); }
TEST(LockedDown, TheKernelMayLackIpv6) { on_each_tier(forbid_ipv6); }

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

// From opening the device to a completion. Gives the error of the call that failed.
int try_everything(const Lines& lines, std::span<uint8_t> memory) try {
  const Side side{lines};
  MUST(ibv_create_comp_channel(side.context));
  const Buffer buffer = side.registered(memory);
  ibv_qp* qp = side.new_qp();
  side.connect(qp, side.address_of(qp));
  Request{IBV_WR_RDMA_READ, {buffer.sge(0, kPage)}, buffer.remote() + kPage}.post(qp);
  side.expect_completion();
  return 0;
} catch (const std::system_error& error) {
  return error.code().value();
} catch (const std::bad_alloc&) {
  return ENOMEM;
}

// Allows a little more in each new process, until that is enough. `ration` returns what ends the shortage.
void expect_clean_failures(const std::function<std::function<void()>(int)>& ration, const std::vector<int>& errors) {
  auto& enough = *static_cast<bool*>(mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  int allowed = 0;
  for (; !enough && allowed < 200 && !testing::Test::HasFailure() && !testing::Test::IsSkipped(); ++allowed) {
    SCOPED_TRACE(allowed);
    run_processes({[&](const Lines& lines) {
      const auto memory = map_pages(4 * kPage);
      const auto relieve = ration(allowed);
      const int error = try_everything(lines, memory);
      relieve();
      enough = error == 0;
      if (!enough) {
        EXPECT_THAT(errors, testing::Contains(error));
      }
      EXPECT_EQ(try_everything(lines, memory), 0);
    }});
  }
  if (testing::Test::IsSkipped()) return;
  EXPECT_TRUE(enough);
  EXPECT_GT(allowed, 2);
}

std::function<void()> limit(int resource, rlim_t value) {
  rlimit before{};
  getrlimit(resource, &before);
  const rlimit during{value, before.rlim_max};
  MUST(setrlimit(resource, &during));
  return [resource, before] { setrlimit(resource, &before); };
}

TEST(Exhaustion, OfDescriptorsFailsCleanlyAndPasses) {
  expect_clean_failures([](int allowed) { return limit(RLIMIT_NOFILE, dup(0) + 1 + allowed); }, {EMFILE});
}

TEST(Exhaustion, OfAddressSpaceFailsCleanlyAndPasses) {
  expect_clean_failures(
      [](int allowed) {
        rlim_t pages = 0;
        std::ifstream{"/proc/self/statm"} >> pages;
        // Closely around the 4 GiB of queues.
        return limit(RLIMIT_AS,
                     pages * kPage + (allowed == 0 ? 1 << 20 : (rlim_t{1} << 32) + (rlim_t{allowed - 1U} << 19)));
      },
      {ENOMEM, EAGAIN});
}

TEST(Exhaustion, OfMappingsFailsCleanlyAndPasses) {
  expect_clean_failures(
      [](int allowed) {
        size_t most = 0;
        std::ifstream{"/proc/sys/vm/max_map_count"} >> most;
        if (most > 70'000) skip("vm.max_map_count is too high to reach quickly");
        const auto pages = map_pages(2 * most * kPage);
        size_t split = 0;
        while (mprotect(&pages[(2 * split + 1) * kPage], kPage, PROT_NONE) == 0) ++split;
        munmap(pages.data(), allowed * kPage);
        return [pages] { munmap(pages.data(), pages.size()); };
      },
      {ENOMEM, EAGAIN});
}

constexpr uid_t kOneUser = 60'001;
constexpr uid_t kAnotherUser = 60'002;

// Nobody else has port 4791 in a network namespace of the test's own.
class Users : public testing::Test {
  void SetUp() override {
    if (std::ifstream map{"/proc/self/uid_map"};
        geteuid() != 0 || std::string(std::istreambuf_iterator<char>{map}, {}).find("4294967295") == std::string::npos)
      GTEST_SKIP() << "only the real root can act as other users";
    if (unshare(CLONE_NEWNET) != 0) GTEST_SKIP() << "a network namespace cannot be made here";
    ASSERT_EQ(std::system("PATH=$PATH:/usr/sbin:/sbin ip link set lo up"), 0);
  }
};

// The log is a file of /proc/self, which setuid closes to us.
std::string explanations_after_setuid() {
  prctl(PR_SET_DUMPABLE, 1);
  return explanations();
}

std::function<void(const Lines&)> as_user(uid_t user, const SideBody& body) {
  return [=](const Lines& lines) {
    MUST(setuid(user));
    MUST(prctl(PR_SET_DUMPABLE, 1));  // As if it had been started as that user.
    Side side{lines};
    body(side);
    side.part();
  };
}

void expect_unanswered(const Link& link) {
  Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
  link.expect_completion(IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Users, TwoHaveTheirOwnDevicesAndCannotReachEachOther) {
  const auto body = [](uint64_t seed) {
    return [seed](Side& side) {
      const Link link = link_up(side, {.timeout = 10}, seed);
      expect_unanswered(link);
      link.expect_explained("peer-absent", "as one user");
      link.meet();
      EXPECT_TRUE(holds(link.local.bytes, pattern(seed, kLinkBytes)));
      ibv_qp* qp = side.new_qp();
      side.connect(qp, side.address_of(qp));
      Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.local.remote()}.post(qp);
      side.expect_completion();
    };
  };
  run_processes({as_user(kOneUser, body(1)), as_user(kAnotherUser, body(2))});
  run_processes({as_user(0, body(1)), as_user(kAnotherUser, body(2))});
}

TEST_F(Users, BothEndsMayCallSetuidAfterOpeningTheDevice) {
  const auto body = [](Side& side) {
    MUST(setuid(kOneUser));
    side.meet();
    link_and_work(side);
  };
  run_sides({body, body});
}

TEST_F(Users, AServerMayCallSetuidBeforeOpeningTheDevice) {
  run_processes({working_after([] { MUST(setuid(kOneUser)); }), as_user(kOneUser, link_and_work)});
}

TEST_F(Users, AWorkerOfARootServerMayCallSetuidAndOpenTheDeviceAfresh) {
  run_processes({[](const Lines& lines) {
                   const Side of_the_parent{lines};
                   if (const pid_t worker = fork(); worker != 0) _exit(status_of(worker) == 0 ? 0 : 1);
                   as_user(kOneUser, link_and_work)(lines);
                 },
                 as_user(kOneUser, link_and_work)});
}

TEST_F(Users, OneEndThatCallsSetuidAloneIsToldWhatToChange) {
  run_sides({[](Side& side) {
               MUST(setuid(kOneUser));
               expect_unanswered(link_up(side, {.timeout = 10}, 1));
               EXPECT_THAT(explanations_after_setuid(), testing::HasSubstr("call setuid in both, or in neither"));
             },
             [](Side& side) { link_up(side, {}, 2); }});
}

}  // namespace
}  // namespace uroce::test
