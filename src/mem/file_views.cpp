#include "mem/file_views.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

namespace uroce::mem {
namespace {

// Raw calls, since the program's thread must not be cancelled in a post.
Mapping map_listed(pid_t owner, const ListedFile& listed) {
  const std::string path = fmt::format("/proc/{}/fd/{}", owner, listed.descriptor);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || FileId{status.st_dev, status.st_ino} != listed.id) return {};
  Fd file = open_uncancelled(path.c_str(), O_RDWR);
  Mapping mapping = Mapping::shared(file.get(), listed.offsets.size(), static_cast<off_t>(listed.offsets.begin));
  mapping.keep_from_dumps_and_children();
  // Closing it would drop any locks that our own program holds on the file.
  struct flock any {
    .l_type = F_WRLCK, .l_whence = SEEK_SET
  };
  if (fcntl(file.get(), F_OFD_GETLK, &any) == 0 && any.l_type != F_UNLCK) file.release();
  return mapping;
}

}  // namespace

std::byte* FileViews::find(const ListedFile& file) noexcept {
  if (lock_.is_mine()) return nullptr;
  const ScopedLock lock{lock_};
  View& view = views_[file.serial % kListedFiles];
  if (view.serial == file.serial) return view.mapping.data();
  try {
    view.mapping = map_listed(owner_, file);
  } catch (const std::exception&) {
    view.mapping = {};
  }
  view.serial = file.serial;
  return view.mapping.data();
}

void FileViews::drop(uint32_t serial) noexcept {
  const ScopedLock lock{lock_};
  if (View& view = views_[serial % kListedFiles]; view.serial == serial) view = {};
}

}  // namespace uroce::mem
