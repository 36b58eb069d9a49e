// uroce doctor
#include <fcntl.h>
#include <fmt/format.h>
#include <linux/userfaultfd.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include <CLI/CLI.hpp>
#include <fstream>

#include "cli/child.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "profile/settings.h"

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

std::string old_kernel() {
  utsname system{};
  uname(&system);
  return strverscmp(system.release, "5.14") >= 0 ? "" : fmt::format("it is {}", std::string_view{system.release});
}

// From a child to its parent, which is no easier than between two servers.
std::string copy_between_processes() {
  static const char kByte = 0;
  const pid_t parent = getpid();
  const pid_t child = checked(fork(), "fork");
  if (child == 0) {
    char byte = 0;
    const iovec ours{&byte, 1};
    const iovec theirs{const_cast<char*>(&kByte), 1};
    std::_Exit(process_vm_readv(parent, &ours, 1, &theirs, 1, 0) == 1 ? 0 : errno);
  }
  int status = 0;
  waitpid(child, &status, 0);
  errno = WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
  return error_unless(status == 0);
}

std::string loopback_down() {
  ifreq request{{"lo"}, {}};
  if (ioctl(Fd{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)}.get(), SIOCGIFFLAGS, &request) != 0)
    return error_unless(false);
  return (request.ifr_flags & IFF_UP) != 0 ? "" : "it is down";
}

std::string below(uint64_t value, uint64_t wanted) { return value >= wanted ? "" : fmt::format("it is {}", value); }

void check_machine(Checkup& checkup) {
  checkup.note("Linux 5.14 or later", old_kernel(),
               "on-demand paging, and atomics on memory that is not shared, will fail");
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
  checkup.note("IPv6", error_opening(socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)),
               "other hosts are reached by IPv4 only");
  checkup.note("raw frames", error_opening(socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0)),
               "RoCE v1 and --vlan need CAP_NET_RAW, or `unshare -Urn`");
}

// Gives what it said if it failed.
std::string self_test(DeviceOptions options, const char* variable, const char* value) {
  options.variables[variable] = value;
  const ChildResult result =
      run_child({library_folder() / "uroce-self-test"}, environment_for(options), std::chrono::seconds{30});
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
