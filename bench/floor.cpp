// What two processes can do with no queue, key or completion.
//   floor pingpong|process_vm_writev BYTES CPU CPU
// Prints the microseconds that half a round trip or one call takes.
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

void pin_to(int cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) throw std::runtime_error("cannot run on CPU " + std::to_string(cpu));
}

uint8_t* pages(size_t size, int sharing) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc{};
  return static_cast<uint8_t*>(mapped);
}

double seconds_since(Clock::time_point began) { return std::chrono::duration<double>(Clock::now() - began).count(); }

double ping_pong(size_t size, int other_cpu) {
  const long iterations = 1 + (1 << 27) / static_cast<long>(size + 4096);
  uint8_t* ping = pages(size, MAP_SHARED);
  uint8_t* pong = pages(size, MAP_SHARED);
  const std::vector<uint8_t> message(size);
  const auto send = [&](uint8_t* to, long round) {
    std::memcpy(to, message.data(), size - 1);
    std::atomic_ref{to[size - 1]}.store(static_cast<uint8_t>(round), std::memory_order_release);
  };
  const auto await = [&](uint8_t* at, long round) {
    while (std::atomic_ref{at[size - 1]}.load(std::memory_order_acquire) != static_cast<uint8_t>(round)) {
    }
  };
  const pid_t echo = fork();
  if (echo == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin_to(other_cpu);
    for (long round = 1; round <= iterations + 1; ++round) await(ping, round), send(pong, round);
    _exit(0);
  }
  send(ping, 1), await(pong, 1);
  const auto began = Clock::now();
  for (long round = 2; round <= iterations + 1; ++round) send(ping, round), await(pong, round);
  const double seconds = seconds_since(began);
  waitpid(echo, nullptr, 0);
  return seconds * 1e6 / 2 / static_cast<double>(iterations);
}

template <class Copy>
double microseconds_each(Copy copy) {
  constexpr double kSeconds = 0.2;
  constexpr int kBetweenClockReads = 64;
  copy();  // Takes the page faults.
  const auto began = Clock::now();
  double copies = 0;
  for (; seconds_since(began) < kSeconds; copies += kBetweenClockReads) {
    for (int done = 0; done < kBetweenClockReads; ++done) {
      copy();
    }
  }
  return seconds_since(began) * 1e6 / copies;
}

double by_kernel(size_t size) {
  const iovec to{pages(size, MAP_PRIVATE), size};
  const pid_t target = fork();
  if (target == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), pause(), _exit(0);
  const iovec from{pages(size, MAP_PRIVATE), size};
  return microseconds_each([&] {
    if (process_vm_writev(target, &from, 1, &to, 1, 0) < 0) throw std::runtime_error(std::strerror(errno));
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words{argv, argv + argc};
  if (words.size() != 5) throw std::runtime_error("usage: floor pingpong|process_vm_writev BYTES CPU CPU");
  const size_t size = std::stoul(words[2]);
  pin_to(std::stoi(words[3]));
  std::cout << (words[1] == "pingpong" ? ping_pong(size, std::stoi(words[4])) : by_kernel(size)) << '\n';
} catch (const std::exception& error) {
  std::cerr << "floor: " << error.what() << '\n';
  return 1;
}
