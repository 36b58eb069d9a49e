#include "support/processes.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <thread>

#include "support/surroundings.h"

namespace uroce::test {
namespace {

constexpr int kSkipped = 77;
constexpr unsigned kSecondsPerProcess = 120;

[[noreturn]] void finish(int status) {
  std::fflush(nullptr);
  _exit(status);
}

// Under scripts/two-hosts, processes take turns between hosts A and B. None keeps a capability.
void settle(size_t index) {
  if (is_between_users()) become(60'001 + index % 2);
  const char* other_host = std::getenv("HOST_B");
  if (other_host == nullptr) return;
  if (index % 2 == 1) MUST(setns(open(other_host, O_RDONLY), CLONE_NEWNET));
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  const std::array<__user_cap_data_struct, 2> none{};
  if (std::getenv("TEST_KEEP_CAPABILITIES") == nullptr)
    MUST(static_cast<int>(syscall(SYS_capset, &header, none.data())));
}

[[noreturn]] void be(size_t index, const std::function<void(const Lines&)>& body, std::vector<int> sockets) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(is_emulated() ? 3 * kSecondsPerProcess : kSecondsPerProcess);
  // /proc/self lists no descriptors once the main thread has left.
  setenv("UROCE_LOG", ("/proc/thread-self/fd/" + std::to_string(memfd_create("explanations", 0))).c_str(), 1);
  try {
    settle(index);
    if (std::getenv("TEST_OLD_KERNEL") != nullptr) refuse_all_that_is_optional();
    body(Lines{std::move(sockets)});
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  if (testing::Test::HasFailure()) std::cout << explanations();
  finish(testing::Test::HasFailure() ? 1 : 0);
}

// Side 0 listens on TEST_PORT, and side 1 calls it at TEST_PEER.
int line_to_other_machine(size_t side) {
  sockaddr_in address{AF_INET, htons(std::stoi(MUST(std::getenv("TEST_PORT")))), {}, {}};
  const auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (side == 0) {
    static const int listener = socket(AF_INET, SOCK_STREAM, 0);
    static const bool listening = bind(listener, generic, sizeof address) == 0 && listen(listener, 8) == 0;
    return listening && is_readable(listener, kPatience) ? accept(listener, nullptr, nullptr) : -1;
  }
  inet_aton(MUST(std::getenv("TEST_PEER")), &address.sin_addr);
  const int line = socket(AF_INET, SOCK_STREAM, 0);
  return eventually([&] { return connect(line, generic, sizeof address) == 0; }) ? line : -1;
}

void run_one_side(size_t side, const std::vector<std::function<void(const Lines&)>>& bodies) {
  ASSERT_EQ(bodies.size(), 2U);
  const int line = line_to_other_machine(side);
  ASSERT_GE(line, 0) << "the other machine does not answer";
  const int yes = 1;
  setsockopt(line, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) be(0, bodies[side], {line});
  close(line);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace

const std::chrono::seconds kPatience{std::getenv("TEST_PATIENCE") != nullptr ? std::stoi(std::getenv("TEST_PATIENCE"))
                                                                             : 20};

void Lines::send(size_t line, const void* bytes, size_t size) const {
  if (::send(sockets_.at(line), bytes, size, MSG_NOSIGNAL) < 0) throw std::runtime_error("the other process has ended");
}

void Lines::receive(size_t line, void* bytes, size_t size) const {
  if (recv(sockets_.at(line), bytes, size, MSG_WAITALL) != static_cast<ssize_t>(size))
    throw std::runtime_error("the other process has ended, or is out of step");
}

bool Lines::has_news(size_t line, std::chrono::milliseconds within) const {
  return is_readable(sockets_.at(line), within);
}

void Lines::await_end(size_t line) const {
  for (char byte = 0; recv(sockets_.at(line), &byte, 1, 0) > 0;) {
  }
}

void Lines::part() const {
  if (sockets_.size() == 1) shutdown(sockets_[0], SHUT_WR);
  for (size_t line = 0; line < sockets_.size(); ++line) await_end(line);
}

void run_processes(const std::vector<std::function<void(const Lines&)>>& bodies) {
  if (const char* side = std::getenv("TEST_SIDE")) return run_one_side(std::stoul(side), bodies);
  if (is_between_users() && !prepare_for_users()) GTEST_SKIP() << kWhyNoUsers;
  std::vector<std::vector<int>> sockets(bodies.size());
  for (size_t other = 1; other < bodies.size(); ++other) {
    std::array<int, 2> ends{};
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()));
    sockets[0].push_back(ends[0]);
    sockets[other].push_back(ends[1]);
  }
  const auto close_all_but = [&](size_t kept) {
    for (size_t i = 0; i < sockets.size(); ++i) {
      if (i != kept) std::ranges::for_each(sockets[i], close);
    }
  };
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (size_t i = 0; i < bodies.size(); ++i) {
    if (children.emplace_back(fork()) != 0) continue;
    close_all_but(i);
    be(i, bodies[i], sockets[i]);
  }
  close_all_but(bodies.size());

  std::vector<int> statuses(children.size(), -1);
  for (size_t i = 0; i < children.size(); ++i) {
    if (i > 0 && statuses[0] != 0) kill(children[i], SIGCONT);  // The first may have failed while this one was stopped.
    waitpid(children[i], &statuses[i], 0);
  }
  if (std::ranges::count(statuses, W_EXITCODE(kSkipped, 0)) != 0) GTEST_SKIP();
  for (size_t i = 0; i < statuses.size(); ++i) {
    EXPECT_TRUE(statuses[i] == 0 || statuses[i] == SIGKILL)
        << "process " << i << " ended with wait status " << statuses[i];
  }
}

bool prepare_for_users() {
  std::ifstream map{"/proc/self/uid_map"};
  const bool has_every_user =
      std::string(std::istreambuf_iterator<char>{map}, {}).find("4294967295") != std::string::npos;
  if (geteuid() != 0 || !has_every_user || unshare(CLONE_NEWNET) != 0) return false;
  MUST(std::system("PATH=$PATH:/usr/sbin:/sbin ip link set lo up"));
  return true;
}

void become(uid_t user) {
  MUST(setuid(user));
  MUST(prctl(PR_SET_DUMPABLE, 1));
}

void skip(const std::string& reason) {
  std::cout << "skipped: " << reason << '\n';
  finish(kSkipped);
}

void must(int result, const char* what) {
  if (result != 0) throw std::system_error(result > 0 ? result : errno, std::generic_category(), what);
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (int tries = 0; !condition(); ++tries) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    if (tries > 1000) std::this_thread::sleep_for(100us);
  }
  return true;
}

bool is_readable(int fd, std::chrono::milliseconds within) {
  pollfd entry{fd, POLLIN, 0};
  return poll(&entry, 1, static_cast<int>(within.count())) == 1;
}

std::string explanations() {
  std::ifstream log{std::getenv("UROCE_LOG")};
  return {std::istreambuf_iterator<char>{log}, {}};
}

}  // namespace uroce::test
