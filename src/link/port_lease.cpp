#include "link/port_lease.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>

#include <filesystem>
#include <thread>

#include "diag/explain.h"
#include "shm/isolation.h"
#include "shm/local_socket.h"

// glibc's other name for clone. ThreadSanitizer intercepts the usual one, and takes it for a fork.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" int __clone(int (*body)(void*), void* stack, int flags, void* argument, ...);

namespace uroce::link {
namespace {

constexpr int kHolderPatienceMs = 5000;

struct Launch {
  std::array<char*, 2> arguments;
  std::array<char*, 2> environment;
  int error;
};

// The holder is listening by the time its first process ends. This never returns, so AddressSanitizer would leave
// its marks on whatever is mapped in the place of this stack later.
[[gnu::no_sanitize_address]] int launch_holder(void* argument) {
  Launch& launch = *static_cast<Launch*>(argument);
  pid_t first = 0;
  launch.error =
      posix_spawn(&first, launch.arguments[0], nullptr, nullptr, launch.arguments.data(), launch.environment.data());
  if (launch.error == 0) syscall(SYS_wait4, first, nullptr, 0, nullptr);
  // valgrind makes this child a fork, and would check it for leaks at an exit or a kill(), which can take minutes.
  siginfo_t ending{};
  ending.si_code = SI_QUEUE;
  return static_cast<int>(syscall(SYS_rt_sigqueueinfo, syscall(SYS_getpid), SIGKILL, &ending));
}

// A child that execs always ends with SIGCHLD, and the program's wait() could take it. So the holder is started by a
// child that shares our memory, does not exec, and ends with no signal.
void start_holder() {
  constexpr size_t kStackBytes = 256 << 10;
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&start_holder), &library);
  std::string program = std::filesystem::path{library.dli_fname}.replace_filename("uroce-port-holder");
  std::string isolation = fmt::format("{}={}", shm::kIsolationVariable, shm::isolation().prefix);
  Launch launch{{program.data(), nullptr}, {isolation.data(), nullptr}, 0};
  const Mapping stack = Mapping::anonymous(kStackBytes);
  const SignalsBlocked none_may_run_in_the_child;
  const pid_t child = checked(__clone(launch_holder, stack.data() + kStackBytes, CLONE_VM | CLONE_VFORK, &launch),
                              "starting uroce-port-holder");
  waitpid(child, nullptr, __WCLONE);
  if (launch.error != 0) throw std::system_error(launch.error, std::generic_category(), program);
}

}  // namespace

// A holder that is about to leave may let us connect and never answer, so only its welcome counts.
PortLease::PortLease() {
  for (int tries = 0; tries < 5; ++tries) {
    holder_ = shm::dial(kHolderName);
    if (!holder_ && errno != ECONNREFUSED && errno != EAGAIN) checked(-1, "calling uroce-port-holder");
    if (holder_ && !shm::is_same_user(holder_))
      refuse(rule::kWirePort, "another user's process poses as the holder of the port");
    LeaseReply welcome{};
    if (holder_ && shm::becomes_readable(holder_, kHolderPatienceMs) &&
        shm::receive_message(holder_, shm::bytes_of(welcome)))
      return;
    start_holder();
  }

  refuse(rule::kWirePort, "uroce-port-holder does not start");
}

PortLease::Loan PortLease::borrow(const LeaseRequest& request) const {
  LeaseReply reply{};
  // After a holder's death, its other borrowers take a moment to let go of the port.
  for (int tries = 0; tries < 20; ++tries, std::this_thread::sleep_for(std::chrono::milliseconds{10})) {
    const bool answered =
        shm::send_message(holder_, shm::bytes_of(request)) && shm::becomes_readable(holder_, kHolderPatienceMs);
    auto files = answered ? shm::receive_message(holder_, shm::bytes_of(reply)) : std::nullopt;
    if (answered && !files)
      checked(Fd{dup(holder_.get())}.get(), "borrowing UDP port 4791");  // Perhaps it found no room.
    if (!files) refuse(rule::kWirePort, "uroce-port-holder does not answer");
    if (!files->empty()) return {std::move(files->front()), reply.is_relayed != 0};
    if (reply.error != EADDRINUSE) break;
  }
  refuse(rule::kWirePort, "UDP port 4791 of {} cannot be had: {}", request.address.text(),
         std::generic_category().message(reply.error));
}

}  // namespace uroce::link
