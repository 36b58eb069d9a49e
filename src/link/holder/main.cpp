// uroce-port-holder: see link/port_lease.h. Started on first use; ends soon after its last client.
#include <fcntl.h>
#include <sys/resource.h>

#include <filesystem>

#include "link/holder/holder.h"

namespace uroce::link {
namespace {

// It must keep nothing of the program that happened to start it: not its files, its signals or its limits.
void let_go_of_parent() {
  std::vector<int> inherited;  // close_range would need Linux 5.9.
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"})
    inherited.push_back(std::stoi(entry.path().filename()));
  std::ranges::for_each(inherited, close);
  for (int standard = 0; standard < 3; ++standard) open("/dev/null", O_RDWR);
  sigset_t none{};
  sigprocmask(SIG_SETMASK, &none, nullptr);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace
}  // namespace uroce::link

int main() try {
  uroce::link::let_go_of_parent();
  const uroce::Fd listener = uroce::shm::listen_as(uroce::link::kHolderName);
  if (!listener) return 0;
  uroce::link::Holder holder;
  if (daemon(0, 1) != 0) return 1;
  constexpr int kIdleMs = 500;
  while (holder.serve(listener, holder.has_clients() ? -1 : kIdleMs)) {
  }
} catch (const std::exception&) {
  return 1;
}
