// Runs each side of a test in a process of its own, under a time limit.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace uroce::test {

using namespace std::chrono_literals;

// How long anything that should happen may take, and how long we watch for what should not.
// TEST_PATIENCE gives the first in seconds.
extern const std::chrono::seconds kPatience;
inline constexpr auto kQuietTime = 30ms;

// The first process has a line to each of the others, numbered from 0. Each of those has one line, to the first.
class Lines {
 public:
  explicit Lines(std::vector<int> sockets) : sockets_(std::move(sockets)) {}

  template <class T>
  void tell(const T& value, size_t line = 0) const {
    send(line, &value, sizeof value);
  }
  template <class T>
  T hear(size_t line = 0) const {
    T value{};
    receive(line, &value, sizeof value);
    return value;
  }
  template <class T>
  T swap(const T& value, size_t line = 0) const {
    tell(value, line);
    return hear<T>(line);
  }
  void meet(size_t line = 0) const { swap('m', line); }
  // Whether there is something to hear.
  bool has_news(size_t line = 0, std::chrono::milliseconds within = 0ms) const;
  // Returns once the other process has ended.
  void await_end(size_t line = 0) const;
  // Returns once every process has called it or ended.
  void part() const;

 private:
  void send(size_t line, const void* bytes, size_t size) const;
  void receive(size_t line, void* bytes, size_t size) const;

  std::vector<int> sockets_;
};

// A process that ends by SIGKILL is taken to have been killed on purpose.
// With TEST_SIDE set to 0 or 1, only that one of two runs here; the other is on another machine.
void run_processes(const std::vector<std::function<void(const Lines&)>>& bodies);

// Ends the calling process, and has the test count as skipped.
[[noreturn]] void skip(const std::string& reason);

// Whether processes take turns between two users, which TEST_USERS asks for.
inline bool is_between_users() { return std::getenv("TEST_USERS") != nullptr; }
// Enters a network namespace where nobody else has a peer id or a port. False if that or setuid cannot be done.
bool prepare_for_users();
inline constexpr const char* kWhyNoUsers =
    "only the real root can act as other users, in a network namespace of its own";
// As if the process had been started as that user.
void become(uid_t user);

// Whether uroce is a build of `make sanitize`.
inline bool is_sanitized() { return std::getenv("TEST_SANITIZER") != nullptr; }

// Whether the CPU is an emulator's, and so tens of times slower.
inline bool is_emulated() { return std::getenv("TEST_EMULATED") != nullptr; }

// For set-up, where going on after a failure makes no sense.
void must(int result, const char* what);
template <class T>
T* must(T* pointer, const char* what) {
  must(pointer == nullptr ? -1 : 0, what);
  return pointer;
}
#define MUST(call) ::uroce::test::must((call), #call)

bool eventually(const std::function<bool()>& condition);
bool is_readable(int fd, std::chrono::milliseconds within);

// What uroce has explained in this process.
std::string explanations();

}  // namespace uroce::test
