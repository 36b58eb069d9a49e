// uroce-port-holder: see net/port_lease.h. Started on first use; ends soon after its last client.
#include <fcntl.h>
#include <sys/resource.h>

#include "net/holder/holder.h"

namespace uroce::net {
namespace {

// It must keep nothing of the program that happened to start it: not its files, its signals or its limits.
void let_go_of_parent() {
  close_range(0, ~0U, 0);
  for (int standard = 0; standard < 3; ++standard) open("/dev/null", O_RDWR);
  sigset_t none{};
  sigprocmask(SIG_SETMASK, &none, nullptr);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace
}  // namespace uroce::net

int main() try {
  uroce::net::let_go_of_parent();
  const uroce::Fd listener = uroce::host::listen_as(uroce::net::kHolderName);
  if (!listener) return 0;
  uroce::net::Holder holder;
  if (daemon(0, 1) != 0) return 1;
  constexpr int kIdleMs = 500;
  while (holder.serve(listener, holder.has_clients() ? -1 : kIdleMs)) {
  }
} catch (const std::exception&) {
  return 1;
}
