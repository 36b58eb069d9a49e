// uroce doctor
#include <fcntl.h>
#include <fmt/format.h>
#include <linux/filter.h>
#include <linux/userfaultfd.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <CLI/CLI.hpp>
#include <fstream>

#include "base/linux_abi.h"
#include "cli/child.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "mem/copy.h"
#include "profile/settings.h"
#include "shm/restartable_copy.h"

namespace uroce::cli {
namespace {

class Checkup {
 public:
  // `obstacle` is empty if all is well.
  void note(std::string_view subject, const std::string& obstacle, std::string_view consequence, bool vital = false) {
    healthy_ = healthy_ && (obstacle.empty() || !vital);
    if (obstacle.empty()) return fmt::print("ok       {}\n", subject);
    fmt::print("{}  {}: {}\n         {}\n", vital ? "FAILED " : "limited", subject, obstacle, consequence);
  }
  bool healthy() const { return healthy_; }

 private:
  bool healthy_ = true;
};

std::string error_unless(bool ok) { return ok ? "" : std::generic_category().message(errno); }
std::string error_opening(long fd) { return error_unless(static_cast<bool>(Fd{static_cast<int>(fd)})); }

// A step that may change the process, or get it killed. It returns 0 or an errno.
std::string in_child(const std::function<int()>& step) {
  const pid_t child = checked(fork(), "fork");
  if (child == 0) std::_Exit(step());
  int status = 0;
  waitpid(child, &status, 0);
  errno = WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
  return error_unless(status == 0);
}

std::string own_memory_file() {
  char byte = 0;
  const Fd file = open_uncancelled("/proc/self/mem", O_RDWR);
  return error_unless(file && pwrite(file.get(), "", 1, static_cast<off_t>(address_of(&byte))) == 1);
}

std::string udp_option(int level, int name, const auto& value) {
  const Fd udp{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  const int yes = 1;
  setsockopt(udp.get(), SOL_SOCKET, SO_REUSEPORT, &yes, sizeof yes);
  return error_unless(setsockopt(udp.get(), level, name, &value, sizeof value) == 0);
}

// Ubuntu lets the namespace be made, and then refuses every capability in it.
std::string user_namespaces() {
  std::string obstacle = in_child([] { return unshare(CLONE_NEWUSER) == 0 && unshare(CLONE_NEWNS) == 0 ? 0 : errno; });
  if (obstacle.empty() || std::ifstream{"/proc/sys/kernel/apparmor_restrict_unprivileged_userns"}.get() != '1')
    return obstacle;
  return "AppArmor forbids them; `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0` allows them";
}

// From a child to its parent, which is no easier than between two servers.
std::string copy_between_processes() {
  static const char kByte = 0;
  const pid_t parent = getpid();
  return in_child([parent] {
    char byte = 0;
    const iovec ours{&byte, 1};
    const iovec theirs{const_cast<char*>(&kByte), 1};
    return process_vm_readv(parent, &ours, 1, &theirs, 1, 0) == 1 ? 0 : errno;
  });
}

std::string loopback_down() {
  ifreq request{{"lo"}, {}};
  if (ioctl(Fd{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)}.get(), SIOCGIFFLAGS, &request) != 0)
    return error_unless(false);
  return (request.ifr_flags & IFF_UP) != 0 ? "" : "it is down";
}

std::string below(uint64_t value, uint64_t wanted) { return value >= wanted ? "" : fmt::format("it is {}", value); }

void check_machine(Checkup& checkup) {
  checkup.note("/proc/self/mem", own_memory_file(), "memory that the program has protected cannot be reached");
  checkup.note("MADV_POPULATE_WRITE", error_unless(mem::can_populate()),
               "on-demand paging takes a system call for each page");
  checkup.note("restartable sequences", shm::has_restartable_copy() ? "" : "they need x86-64 and glibc 2.35",
               "each small message to private memory takes a system call");
  checkup.note("process_vm_writev", copy_between_processes(),
               "memory that is not shared is reached through /proc/PID/mem, more slowly; see kernel.yama.ptrace_scope");
  checkup.note("userfaultfd", error_opening(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY)),
               "--memory share cannot move the pages of a threaded program; they are copied instead");
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  checkup.note("1024 descriptors or more", below(files.rlim_cur, 1024),
               "each peer process takes about six; raise `ulimit -n`");
  uint64_t buffer = 0;
  std::ifstream{"/proc/sys/net/core/rmem_max"} >> buffer;
  checkup.note("net.core.rmem_max of 4 MiB or more",
               buffer == 0 ? "it cannot be read in this network namespace" : below(buffer, 4 << 20),
               "between hosts, bursts may lose packets");
  checkup.note("loopback", loopback_down(), "only shared memory works; `ip link set lo up`");
  checkup.note("UDP segmentation", udp_option(IPPROTO_UDP, UDP_SEGMENT, 0), "each packet takes a system call to send");
  checkup.note("UDP merging", udp_option(IPPROTO_UDP, UDP_GRO, 1), "packets are received singly, more slowly");
  sock_filter to_the_first = BPF_STMT(BPF_RET, 0);
  checkup.note("steering by QP number", udp_option(SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, sock_fprog{1, &to_the_first}),
               "a helper process passes on every packet, more slowly");
  checkup.note("user namespaces", user_namespaces(),
               "--mount-sysfs and --isolate-network need root, and `unshare -Urn` does not work");
  checkup.note("IPv6", error_opening(socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)),
               "other hosts are reached by IPv4 only");
  checkup.note("raw frames", error_opening(socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0)),
               "RoCE v1 and --vlan need CAP_NET_RAW, or `unshare -Urn`");
}

// Gives what it said if it failed.
std::string self_test(DeviceOptions options, const char* variable, const char* value) {
  options.variables[variable] = value;
  const ChildResult result =
      run_child({{library_folder() / "uroce-self-test"}, environment_for(options), std::chrono::seconds{30}});
  return result.passed() ? "" : fmt::format("{}\n{}", result.verdict(), trimmed(result.output));
}

}  // namespace

void add_doctor(CLI::App& app) {
  auto options = std::make_shared<DeviceOptions>();
  CLI::App* doctor =
      app.add_subcommand("doctor", "Say what this machine allows, and run a self-test; exit 1 if that fails");
  doctor->callback([options] {
    Checkup checkup;
    check_machine(checkup);
    checkup.note("self-test in shared memory", self_test(*options, variable::kMemory, "auto"), "no program will work",
                 true);
    checkup.note("self-test with copied memory", self_test(*options, variable::kMemory, "copy"),
                 "threaded programs will not work", true);
    checkup.note("self-test over UDP on loopback",
                 loopback_down().empty() ? self_test(*options, variable::kTransport, "wire") : "loopback is down",
                 "--transport wire, --pcap and packet faults will not work");
    if (!checkup.healthy()) throw CLI::RuntimeError{1};
  });
}

}  // namespace uroce::cli
