// Owning wrappers for what the kernel hands out.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <system_error>
#include <utility>

#include "base/own_descriptors.h"

#ifdef UROCE_SANITIZE_thread
extern "C" void __sanitizer_syscall_pre_impl_close(long fd);
#endif

namespace uroce {

template <class Result>
Result checked(Result result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

// Unlike write(), never a point where the program's thread can be cancelled while it holds our locks.
inline ssize_t write_uncancelled(int fd, const void* bytes, size_t size) noexcept {
  return syscall(SYS_write, fd, bytes, size);
}

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) { OwnDescriptors::add(fd); }
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ < 0) return;
#ifdef UROCE_SANITIZE_thread
    __sanitizer_syscall_pre_impl_close(fd_);
#endif
    syscall(SYS_close, release());
  }
  int get() const { return fd_; }
  int release() {
    OwnDescriptors::remove(fd_);
    return std::exchange(fd_, -1);
  }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

class Mapping {
 public:
  Mapping() = default;
  static Mapping shared(int fd, size_t size, off_t offset = 0, int protection = PROT_READ | PROT_WRITE) {
    return {mmap(nullptr, size, protection, MAP_SHARED, fd, offset), size};
  }
  static Mapping anonymous(size_t size, void* near = nullptr) {
    return {mmap(near, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size};
  }
  Mapping(Mapping&& other) noexcept : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping() {
    if (data_ != nullptr) munmap(data_, size_);
  }
  std::byte* data() const { return data_; }
  // For memory that is shared with peers, which neither a core dump nor the child of a fork should get.
  void keep_from_dumps_and_children() const {
    syscall(SYS_madvise, data_, size_, MADV_DONTDUMP);
    syscall(SYS_madvise, data_, size_, MADV_DONTFORK);
  }
  size_t size() const { return size_; }

 private:
  Mapping(void* data, size_t size) : data_(static_cast<std::byte*>(data)), size_(size) {
    if (data == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  }

  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

// For objects whose address others hold.
class Immovable {
 public:
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

class SignalsBlocked : Immovable {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

void set_file_size(const Fd& file, uint64_t size);
// `how` is O_TRUNC or O_APPEND.
Fd open_for_writing(const std::string& path, int how);
// `path` is for the error.
void write_all(const Fd& file, std::string_view text, const std::string& path);
// A memfd that costs nothing until it is written.
Fd make_sparse_file(const char* name, uint64_t size);

// Unlike open(), never a cancellation point, and unseen by the interposer. Close-on-exec; empty if it fails.
Fd open_uncancelled(const char* path, int flags) noexcept;

uint64_t random_bits();

inline size_t page_size() { return static_cast<size_t>(getpagesize()); }
constexpr uint64_t round_down(uint64_t value, uint64_t unit) { return value / unit * unit; }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return round_down(value + unit - 1, unit); }

// Verbs carry addresses as integers.
inline std::byte* pointer_to(uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}
inline uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

inline constexpr size_t kCacheLine = 64;

bool has_capability(unsigned capability);

}  // namespace uroce
