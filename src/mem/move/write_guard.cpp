#include "mem/move/write_guard.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>

#include "base/linux_abi.h"
#include "mem/copy.h"

namespace uroce::mem {
namespace {

// A privileged process can also hold up the kernel's stores, such as read() into the range.
int open_faults() {
  const long fd = syscall(SYS_userfaultfd, O_CLOEXEC);
  return static_cast<int>(fd >= 0 ? fd : syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
}

}  // namespace

WriteGuard::WriteGuard(Range pages) noexcept : faults_(open_faults()) {
  const uffdio_range range{pages.begin, pages.size()};
  uffdio_api api{UFFD_API, UFFD_FEATURE_PAGEFAULT_FLAG_WP, 0};
  uffdio_register watch{range, UFFDIO_REGISTER_MODE_WP, 0};
  uffdio_writeprotect protect{range, UFFDIO_WRITEPROTECT_MODE_WP};
  // A page that was never touched cannot be protected, so give each the zero page first.
  holds_ = faults_ && ioctl(faults_.get(), UFFDIO_API, &api) == 0 && fault_in(pages, false) &&
           ioctl(faults_.get(), UFFDIO_REGISTER, &watch) == 0 &&
           ioctl(faults_.get(), UFFDIO_WRITEPROTECT, &protect) == 0;
}

}  // namespace uroce::mem
