#include "base/threads.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <string_view>

#include "base/linux_abi.h"
#include "base/system.h"

namespace uroce {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local pid_t own_thread_id = 0;
constinit std::atomic<int> own_threads = 0;

using ProcText = std::array<char, 256>;

// Empty if it cannot be read. It allocates nothing.
std::string_view read_about(pid_t thread, const char* what, ProcText& text) {
  *fmt::format_to(text.data(), "/proc/{0}/task/{0}/{1}", thread, what) = '\0';
  const Fd file = open_uncancelled(text.data(), O_RDONLY);
  const long size = file ? std::max(syscall(SYS_read, file.get(), text.data(), text.size() - 1), 0L) : 0;
  text.at(size) = '\0';
  return {text.data(), static_cast<size_t>(size)};
}

}  // namespace

pid_t this_thread_id() noexcept {
  if (own_thread_id == 0) [[unlikely]]
    own_thread_id = kernel_thread_id();
  return own_thread_id;
}

void forget_threads() noexcept { own_threads = own_thread_id = 0; }

void Backoff::pause() noexcept {
  constexpr timespec kNap{0, 50'000};
  if (has_yielded()) {
    syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &kNap, nullptr);  // Not a cancellation point.
    return;
  }
  has_spun() ? void(sched_yield()) : relax_cpu();
  ++pauses_;
}

ThreadState state_of_thread(pid_t thread) noexcept {
  ProcText text;
  const std::string_view line = read_about(thread, "stat", text);
  if (line.empty())
    return syscall(SYS_tkill, thread, 0) != 0 && errno != EPERM ? ThreadState::kGone : ThreadState::kRunning;
  // The state follows the thread's name, which may hold any character.
  const size_t state = line.rfind(')') + 2;
  switch (state < line.size() ? line[state] : 'R') {
    case 'S': return ThreadState::kAsleep;
    case 'T':
    case 't': return ThreadState::kStopped;
    case 'Z':
    case 'X': return ThreadState::kGone;
    default: return ThreadState::kRunning;
  }
}

uint64_t next_instruction_of(pid_t thread) noexcept {
  ProcText text;
  const std::string_view line = read_about(thread, "syscall", text);
  const size_t last = line.rfind(" 0x");
  return last == std::string_view::npos ? 0 : std::strtoull(&text.at(last), nullptr, 16);
}

uint64_t pid_namespace() noexcept {
  // A /proc that was mounted in another namespace shows other numbers than our system calls take.
  std::array<char, 32> link{};
  struct stat status {};
  const bool shows_ours =
      readlink("/proc/self", link.data(), link.size() - 1) > 0 && std::atoi(link.data()) == getpid();
  return shows_ours && stat("/proc/thread-self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

void count_own_thread(int change) noexcept { own_threads += change; }

unsigned count_program_threads() noexcept {
  const int ours = own_threads;
  // The link count of this directory is two more than the threads.
  struct stat tasks {};
  if (stat("/proc/self/task", &tasks) != 0) return UINT32_MAX;
  return static_cast<unsigned>(tasks.st_nlink) - 2 - ours - (state_of_thread(getpid()) == ThreadState::kGone ? 1 : 0);
}

unsigned count_usable_cpus() noexcept {
  cpu_set_t allowed{};
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
}

}  // namespace uroce
