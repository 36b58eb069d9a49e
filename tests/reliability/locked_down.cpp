// Hosts that forbid things.
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "reliability/common.h"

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

}  // namespace
}  // namespace uroce::test
