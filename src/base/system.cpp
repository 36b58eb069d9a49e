#include "base/system.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/random.h>
#include <sys/resource.h>

namespace uroce {

void set_file_size(const Fd& file, uint64_t size) {
  // Past the limit, ftruncate would kill the program with SIGXFSZ.
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  if (limit.rlim_cur < size) {
    throw std::system_error(EFBIG, std::generic_category(), "shared memory is larger than `ulimit -f` allows");
  }
  checked(ftruncate(file.get(), static_cast<off_t>(size)), "ftruncate");
}

Fd make_sparse_file(const char* name, uint64_t size) {
  Fd file{checked(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create")};
  set_file_size(file, size);
  return file;
}

Fd open_for_writing(const std::string& path, int how) {
  return Fd{checked(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | how, 0666), path.c_str())};
}

void write_all(const Fd& file, std::string_view text, const std::string& path) {
  while (!text.empty()) text.remove_prefix(checked(write(file.get(), text.data(), text.size()), path.c_str()));
}

Fd open_uncancelled(const char* path, int flags) noexcept {
  return Fd{static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC))};
}

uint64_t random_bits() {
  uint64_t bits = 0;
  checked(getrandom(&bits, sizeof bits, 0), "getrandom");
  return bits;
}

bool has_capability(unsigned capability) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  syscall(SYS_capget, &header, sets.data());
  return (sets.at(CAP_TO_INDEX(capability)).effective & CAP_TO_MASK(capability)) != 0;
}

}  // namespace uroce
