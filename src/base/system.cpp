#include "base/system.h"

#include <sys/random.h>
#include <sys/resource.h>

namespace uroce {

Fd make_sparse_file(const char* name, uint64_t size) {
  // Past the limit, ftruncate would kill the program with SIGXFSZ.
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  if (limit.rlim_cur < size) {
    throw std::system_error(EFBIG, std::generic_category(), "shared memory is larger than `ulimit -f` allows");
  }
  Fd file{checked(memfd_create(name, MFD_CLOEXEC), "memfd_create")};
  checked(ftruncate(file.get(), static_cast<off_t>(size)), "ftruncate");
  return file;
}

uint64_t random_bits() {
  uint64_t bits = 0;
  checked(getrandom(&bits, sizeof bits, 0), "getrandom");
  return bits;
}

}  // namespace uroce
