#include "mem/file_views.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <mutex>

namespace uroce::mem {
namespace {

// Raw calls, since the program's thread must not be cancelled in a post.
Mapping map_listed(pid_t owner, const ListedFile& listed) {
  const std::string path = fmt::format("/proc/{}/fd/{}", owner, listed.descriptor);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || FileId{status.st_dev, status.st_ino} != listed.id) return {};
  Fd file{static_cast<int>(syscall(SYS_openat, AT_FDCWD, path.c_str(), O_RDWR | O_CLOEXEC))};
  Mapping mapping = Mapping::shared(file.get(), listed.offsets.size(), static_cast<off_t>(listed.offsets.begin));
  madvise(mapping.data(), mapping.size(), MADV_DONTDUMP);
  // Closing it would drop any locks that our own program holds on the file.
  struct flock any {
    .l_type = F_WRLCK, .l_whence = SEEK_SET
  };
  if (fcntl(file.get(), F_OFD_GETLK, &any) == 0 && any.l_type != F_UNLCK) file.release();
  return mapping;
}

}  // namespace

[[gnu::noinline]] std::byte* FileViews::map(uint64_t serial) noexcept {
  const std::lock_guard lock{lock_};
  View& view = views_[serial % kListedFiles];
  if (view.serial == serial) return view.mapping.data();
  try {
    view.mapping = map_listed(owner_, table_[serial % kListedFiles]);
  } catch (const std::exception&) {
    view.mapping = {};
  }
  view.serial = serial;
  return view.mapping.data();
}

// The owner has waited for every visit that could have been using them.
void FileViews::drop_withdrawn() noexcept {
  const std::lock_guard lock{lock_};
  for (size_t index = 0; index < views_.size(); ++index) {
    View& view = views_[index];
    if (view.serial == 0 || view.serial == table_[index].serial) continue;
    view.serial = 0;
    view.mapping = {};
  }
}

}  // namespace uroce::mem
