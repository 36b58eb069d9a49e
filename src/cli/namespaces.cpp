#include "cli/namespaces.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>

#include "base/system.h"
#include "base/words.h"

namespace uroce::cli {
namespace {

void write_setting(const char* path, const std::string& text) {
  const Fd file{checked(open(path, O_WRONLY | O_CLOEXEC), path)};
  checked(write(file.get(), text.data(), text.size()), path);
}

}  // namespace

void enter_namespaces(int kinds) {
  if (unshare(kinds) != 0) {
    const uid_t user = geteuid();
    const gid_t group = getegid();
    checked(unshare(CLONE_NEWUSER | kinds), "making a user namespace");
    write_setting("/proc/self/setgroups", "deny");
    write_setting("/proc/self/uid_map", fmt::format("{0} {0} 1", user));
    write_setting("/proc/self/gid_map", fmt::format("{0} {0} 1", group));
  }
  if ((kinds & CLONE_NEWNS) != 0)
    checked(mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr), "keeping our mounts to ourselves");
}

void enter_private_network() try {
  enter_namespaces(CLONE_NEWNET | CLONE_NEWNS);
  ifreq loopback{{"lo"}, {}};
  loopback.ifr_flags = IFF_UP;
  checked(ioctl(Fd{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)}.get(), SIOCSIFFLAGS, &loopback),
          "bringing up loopback");
  // UCX would try the machine's interfaces that it found there. Some containers forbid this.
  mount("sysfs", "/sys", "sysfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr);
} catch (const std::system_error& error) {
  throw SettingError(
      fmt::format("--isolate-network needs root or user namespaces; see `uroce doctor`: {}", error.what()));
}

}  // namespace uroce::cli
