#include "link/port_lease.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>

#include <filesystem>
#include <thread>

#include "diag/explain.h"
#include "shm/local_socket.h"

namespace uroce::link {
namespace {

constexpr int kHolderPatienceMs = 5000;

// It is listening by the time its first process ends.
void start_holder() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&start_holder), &library);
  std::string program = std::filesystem::path{library.dli_fname}.replace_filename("uroce-port-holder");
  std::array<char*, 2> arguments{program.data(), nullptr};
  pid_t first = 0;
  if (const int error = posix_spawn(&first, program.c_str(), nullptr, nullptr, arguments.data(), &arguments[1]);
      error != 0) {
    throw std::system_error(error, std::generic_category(), program);
  }
  while (waitpid(first, nullptr, 0) < 0 && errno == EINTR) {
  }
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

Fd PortLease::borrow(const LeaseRequest& request) const {
  LeaseReply reply{};
  // After a holder's death, its other borrowers take a moment to let go of the port.
  for (int tries = 0; tries < 20; ++tries, std::this_thread::sleep_for(std::chrono::milliseconds{10})) {
    const bool answered =
        shm::send_message(holder_, shm::bytes_of(request)) && shm::becomes_readable(holder_, kHolderPatienceMs);
    auto files = answered ? shm::receive_message(holder_, shm::bytes_of(reply)) : std::nullopt;
    if (answered && !files)
      checked(Fd{dup(holder_.get())}.get(), "borrowing UDP port 4791");  // Perhaps it found no room.
    if (!files) refuse(rule::kWirePort, "uroce-port-holder does not answer");
    if (!files->empty()) return std::move(files->front());
    if (reply.error != EADDRINUSE) break;
  }
  refuse(rule::kWirePort, "UDP port 4791 of {} cannot be had: {}", request.address.text(),
         std::generic_category().message(reply.error));
}

}  // namespace uroce::link
