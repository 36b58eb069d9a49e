// rdma-core's helpers for reading sysfs.
#include <fcntl.h>

#include "abi/ibverbs/boundary.h"

using namespace uroce;

UROCE_EXPORT const char* ibv_get_sysfs_path() { return "/sys"; }

// Without the final newline. Our own files come through the interposer, as they do for the program.
UROCE_EXPORT int ibv_read_sysfs_file(const char* dir, const char* file, char* buf, size_t size) {
  uroce::note_result(buf, size);
  const Fd opened{open(fmt::format("{}/{}", dir, file).c_str(), O_RDONLY | O_CLOEXEC)};
  ssize_t length = opened ? read(opened.get(), buf, size) : -1;
  if (length > 0 && buf[length - 1] == '\n') --length;
  if (length < 0 || static_cast<size_t>(length) == size) return -1;
  buf[length] = '\0';
  return static_cast<int>(length);
}
