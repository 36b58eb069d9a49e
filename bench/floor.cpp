// What two processes can do with no queue, key or completion.
//   floor latency|memcpy|process_vm_writev BYTES ITERATIONS CPU CPU
// Prints half a round trip in microseconds, or MiB a second.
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

uint8_t* shared_pages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc{};
  return static_cast<uint8_t*>(pages);
}

double seconds_since(Clock::time_point began) { return std::chrono::duration<double>(Clock::now() - began).count(); }

double latency(size_t size, long iterations, int other_cpu) {
  uint8_t* ping = shared_pages(size);
  uint8_t* pong = shared_pages(size);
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
double bandwidth(size_t size, long iterations, Copy copy) {
  const auto began = Clock::now();
  for (long i = 0; i < iterations; ++i) {
    copy();
    std::atomic_signal_fence(std::memory_order_seq_cst);  // Or the compiler would copy once.
  }
  return static_cast<double>(size) * static_cast<double>(iterations) / seconds_since(began) / (1 << 20);
}

double by_memcpy(size_t size, long iterations) {
  return bandwidth(size, iterations,
                   [size, from = shared_pages(size), to = shared_pages(size)] { std::memcpy(to, from, size); });
}

double by_kernel(size_t size, long iterations) {
  const iovec from{shared_pages(size), size};
  const iovec to{mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size};
  const pid_t target = fork();
  if (target == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), pause(), _exit(0);
  return bandwidth(size, iterations, [&] {
    if (process_vm_writev(target, &from, 1, &to, 1, 0) < 0) throw std::runtime_error(std::strerror(errno));
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words{argv, argv + argc};
  if (words.size() != 6)
    throw std::runtime_error("usage: floor latency|memcpy|process_vm_writev BYTES ITERATIONS CPU CPU");
  const size_t size = std::stoul(words[2]);
  const long iterations = std::stol(words[3]);
  pin_to(std::stoi(words[4]));
  const auto copy = words[1] == "memcpy" ? by_memcpy : by_kernel;
  std::cout << (words[1] == "latency" ? latency(size, iterations, std::stoi(words[5])) : copy(size, iterations))
            << '\n';
} catch (const std::exception& error) {
  std::cerr << "floor: " << error.what() << '\n';
  return 1;
}
