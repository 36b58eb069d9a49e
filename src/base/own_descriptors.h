// Which descriptors are uroce's. Programs close all that they do not know, and then use the numbers again.
#pragma once

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

namespace uroce {

// Takes no lock, since close() may be called from a signal handler.
class OwnDescriptors {
 public:
  static void add(int fd) {
    if (is_listable(fd)) words_[fd / 64].fetch_or(uint64_t{1} << fd % 64);
  }
  static void remove(int fd) {
    if (!is_listable(fd)) return;
    inheritable_[fd / 64].fetch_and(~(uint64_t{1} << fd % 64));
    words_[fd / 64].fetch_and(~(uint64_t{1} << fd % 64));
  }
  // For one that the program knows of, as it does a completion channel's.
  static void let_children_inherit(int fd) {
    if (is_listable(fd)) inheritable_[fd / 64].fetch_or(uint64_t{1} << fd % 64);
  }

  // In the child of a fork, which would otherwise hide its parent's death and keep its names and ports.
  static void close_parents() {
    for (unsigned word = 0; word < words_.size(); ++word) {
      if (words_[word] == 0) continue;
      for (uint64_t bits = words_[word].exchange(0) & ~inheritable_[word].exchange(0); bits != 0; bits &= bits - 1) {
        if (const int fd = static_cast<int>(word * 64) + std::countr_zero(bits); is_still_ours(fd))
          syscall(SYS_close, fd);
      }
    }
  }

  // All of ours are close-on-exec. Any other has been put in its place by dup2.
  static bool is_still_ours(int fd) { return fcntl(fd, F_GETFD) == FD_CLOEXEC; }

  static std::optional<unsigned> first_within(unsigned first, unsigned last) {
    for (unsigned fd = first; fd <= last && fd < kListable; fd += 64 - fd % 64) {
      const uint64_t from_here = words_[fd / 64] >> fd % 64;
      if (from_here != 0 && fd + std::countr_zero(from_here) <= last) return fd + std::countr_zero(from_here);
    }
    return std::nullopt;
  }

 private:
  static constexpr unsigned kListable = 1 << 16;
  static bool is_listable(int fd) { return static_cast<unsigned>(fd) < kListable; }

  static inline constinit std::array<std::atomic<uint64_t>, kListable / 64> words_{};
  static inline constinit std::array<std::atomic<uint64_t>, kListable / 64> inheritable_{};
};

}  // namespace uroce
