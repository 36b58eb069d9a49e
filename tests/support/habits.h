// The ways in which programs hold memory and wait. They decide who carries out a request, which must never show.
#pragma once

#include <sys/mman.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "support/side.h"

namespace uroce::test {

// Nearly every real program has a second thread.
inline void add_idle_thread() {
  std::thread{[] {
    for (;;) pause();
  }}.detach();
}

// Far below other mappings, so that none takes the place of these pages once they are unmapped.
inline std::span<uint8_t> map_apart(size_t size, int file = -1) {
  static uintptr_t next = 0x2000'0000'0000;
  auto* hint = reinterpret_cast<void*>(std::exchange(next, next + (size_t{1} << 30)));  // NOLINT(*-no-int-to-ptr)
  void* pages = mmap(hint, size, PROT_READ | PROT_WRITE, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
  must(pages == MAP_FAILED ? -1 : 0, "mmap");
  return {static_cast<uint8_t*>(pages), size};
}

inline int new_memfd(size_t size) {
  const int file = memfd_create("test", MFD_CLOEXEC);
  MUST(ftruncate(file, static_cast<off_t>(size)));
  return file;
}

enum class Memory : uint8_t { kPartOfAPage, kPrivate, kMemfd };
inline void PrintTo(Memory memory, std::ostream* out) {
  *out << std::array{"PartOfAPage", "Private", "Memfd"}.at(static_cast<size_t>(memory));
}

inline std::span<uint8_t> allocate(Memory memory, size_t size) {
  if (memory == Memory::kPartOfAPage) return map_apart(size + 64).subspan(64);
  const size_t whole = (size + kPage - 1) / kPage * kPage;
  return map_apart(whole, memory == Memory::kMemfd ? new_memfd(whole) : -1);
}

using Undo = std::function<void()>;

inline char run_state_of(pid_t process) {
  std::ifstream stat{"/proc/" + std::to_string(process) + "/stat"};
  std::string word;
  stat >> word >> word >> word;
  return word.empty() ? '?' : word.front();
}

// Returns once all of its threads have stopped, with what continues it.
inline Undo stop_process(pid_t process) {
  MUST(kill(process, SIGSTOP));
  for (const auto& task : std::filesystem::directory_iterator{"/proc/" + std::to_string(process) + "/task"}) {
    if (!eventually([&] { return run_state_of(std::stoi(task.path().filename())) == 'T'; }))
      throw std::runtime_error("the process did not stop");
  }
  return [process] { kill(process, SIGCONT); };
}

enum class Habit : uint8_t { kPolls, kSleeps, kAlternates };
inline constexpr std::array kHabits{Habit::kPolls, Habit::kSleeps, Habit::kAlternates};
inline void PrintTo(Habit habit, std::ostream* out) {
  *out << std::array{"Polls", "Sleeps", "Alternates"}.at(static_cast<size_t>(habit));
}

// Waits in the manner of a habit. Completions that it polls meanwhile are kept for `completion`.
class Waiter {
 public:
  Waiter(const Side& side, Habit habit) : side_(side), habit_(habit) {}

  void until(const char* what, const std::function<bool()>& condition) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!condition()) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error(std::string{"in vain: "} + what);
      pass_time();
    }
  }

  template <class T>
  T hear(size_t line = 0) {
    if (habit_ == Habit::kSleeps) side_.has_news(line, kPatience);
    until("waiting for the other process", [&] { return side_.has_news(line); });
    return side_.hear<T>(line);
  }
  void meet(size_t line = 0) { side_.tell('m', line), hear<char>(line); }

  std::optional<ibv_wc> try_completion() {
    if (polled_.empty()) poll();
    if (polled_.empty()) return std::nullopt;
    const ibv_wc wc = polled_.front();
    polled_.pop_front();
    return wc;
  }
  ibv_wc completion() {
    until("waiting for a completion", [&] { return !polled_.empty() || poll(); });
    const ibv_wc wc = polled_.front();
    polled_.pop_front();
    return wc;
  }

  // For some microseconds.
  void pass_time() {
    if (habit_ == Habit::kSleeps || (habit_ == Habit::kAlternates && random_() % 16 == 0))
      return std::this_thread::sleep_for(std::chrono::microseconds{random_() % 200});
    for (int count = 0; count < 256 && !poll(); ++count) {
    }
    sched_yield();  // The peer may have no core of its own.
  }

 private:
  bool poll() {
    ibv_wc wc{};
    if (ibv_poll_cq(side_.cq, 1, &wc) != 1) return false;
    polled_.push_back(wc);
    return true;
  }

  const Side& side_;
  Habit habit_;
  std::minstd_rand random_{1};
  std::deque<ibv_wc> polled_;
};

}  // namespace uroce::test
