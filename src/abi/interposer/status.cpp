// A file's type, rights and attributes.
#undef _FORTIFY_SOURCE
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

#include "abi/interposer/stand_in.h"
#include "abi/interposer/virtual_path.h"

using namespace uroce::interposer;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
namespace {

int real_fstatat(int directory, const char* path, struct stat* status, int flags) {
#if __GLIBC_PREREQ(2, 33)
  return UROCE_NEXT(fstatat)(directory, path, status, flags);
#else  // Which of its functions the C library has is not known until the program runs.
  return static_cast<int>(syscall(SYS_newfstatat, directory, path, status, flags));
#endif
}

struct stat status_of(Kind kind, std::string_view path) {
  constexpr off_t kSizeOfAttribute = 4096;
  struct stat status {};
  // The device's file is /dev/null once it is open. The rest have the times and the file system of /sys.
  real_fstatat(AT_FDCWD, kind == Kind::kCharacterDevice ? "/dev/null" : "/sys", &status, 0);
  if (kind == Kind::kCharacterDevice) return status;
  status.st_ino = inode_of(path);
  status.st_mode = mode_of(kind);
  status.st_nlink = 1;  // For a folder, that says nothing of how many it holds.
  status.st_size = kind == Kind::kFile ? kSizeOfAttribute : 0;
  return status;
}

// What an open file stands for, if it is a stand-in.
std::optional<struct stat> status_behind(PathAt at, mode_t mode, nlink_t links) {
  if ((at.flags & AT_EMPTY_PATH) == 0 || !is_mode_of_stand_in(mode, links)) return std::nullopt;
  const ErrnoKept kept;
  const ShortPath path = path_of(at.directory);
  for (const Kind kind : {Kind::kDirectory, Kind::kFile, Kind::kLink}) {
    if (path.is_ours && ((mode_of(kind) ^ mode) & ACCESSPERMS) == 0) return status_of(kind, path.text());
  }
  return std::nullopt;
}

struct statx extended(const struct stat& status) {
  const auto time = [](timespec at) { return statx_timestamp{at.tv_sec, static_cast<uint32_t>(at.tv_nsec)}; };
  struct statx result {};
  result.stx_mask = STATX_BASIC_STATS;
  result.stx_blksize = static_cast<uint32_t>(status.st_blksize);
  result.stx_nlink = static_cast<uint32_t>(status.st_nlink);
  result.stx_uid = status.st_uid;
  result.stx_gid = status.st_gid;
  result.stx_mode = static_cast<uint16_t>(status.st_mode);
  result.stx_ino = status.st_ino;
  result.stx_size = status.st_size;
  result.stx_atime = time(status.st_atim);
  result.stx_ctime = time(status.st_ctim);
  result.stx_mtime = time(status.st_mtim);
  result.stx_rdev_major = major(status.st_rdev);
  result.stx_rdev_minor = minor(status.st_rdev);
  result.stx_dev_major = major(status.st_dev);
  result.stx_dev_minor = minor(status.st_dev);
  return result;
}

int stat_at(int directory, const char* path, struct stat* status, int flags) {
  const PathAt at{directory, path, flags};
  return with_path(
      at,
      [&](const char* real) {
        if (real_fstatat(directory, real, status, flags) != 0) return -1;
        if (const auto ours = status_behind(at, status->st_mode, status->st_nlink)) *status = *ours;
        return 0;
      },
      [&](const SysfsEntry& entry) {
        *status = status_of(entry.kind, entry.path);
        return 0;
      });
}

int stat_open(int file, struct stat* status) {
  return file < 0 ? fail_with<int>(EBADF) : stat_at(file, "", status, AT_EMPTY_PATH);
}

// R_OK, W_OK and X_OK are the bits that a mode has for other users.
auto access_check(int wanted) {
  return
      [wanted](const SysfsEntry& entry) { return (wanted & ~mode_of(entry.kind)) == 0 ? 0 : fail_with<int>(EACCES); };
}

ssize_t no_attribute(const SysfsEntry& /*entry*/) { return fail_with<ssize_t>(ENODATA); }
ssize_t no_attributes(const SysfsEntry& /*entry*/) { return 0; }

}  // namespace

// Headers before glibc 2.33 define the first four inline, as calls of the second four, so ours have other names in C++.
#define UROCE_STAT(name, parameters)                                    \
  UROCE_INTERPOSE int interposed_##name parameters noexcept asm(#name); \
  int interposed_##name parameters noexcept

UROCE_STAT(stat, (const char* path, struct stat* status)) { return stat_at(AT_FDCWD, path, status, 0); }
UROCE_STAT(lstat, (const char* path, struct stat* status)) {
  return stat_at(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
UROCE_STAT(fstat, (int file, struct stat* status)) { return stat_open(file, status); }
UROCE_STAT(fstatat, (int directory, const char* path, struct stat* status, int flags)) {
  return stat_at(directory, path, status, flags);
}

UROCE_INTERPOSE int __xstat(int /*version*/, const char* path, struct stat* status) noexcept {
  return stat_at(AT_FDCWD, path, status, 0);
}
UROCE_INTERPOSE int __lxstat(int /*version*/, const char* path, struct stat* status) noexcept {
  return stat_at(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
UROCE_INTERPOSE int __fxstat(int /*version*/, int file, struct stat* status) noexcept {
  return stat_open(file, status);
}
UROCE_INTERPOSE int __fxstatat(int /*version*/, int directory, const char* path, struct stat* status,
                               int flags) noexcept {
  return stat_at(directory, path, status, flags);
}

UROCE_INTERPOSE int statx(int directory, const char* path, int flags, unsigned mask, struct statx* status) noexcept {
  const PathAt at{directory, path, flags};
  return with_path(
      at,
      [&](const char* real) {
        if (UROCE_NEXT(statx)(directory, real, flags, mask, status) != 0) return -1;
        if (const auto ours = status_behind(at, status->stx_mode, status->stx_nlink)) *status = extended(*ours);
        return 0;
      },
      [&](const SysfsEntry& entry) {
        *status = extended(status_of(entry.kind, entry.path));
        return 0;
      });
}

UROCE_INTERPOSE int access(const char* path, int mode) noexcept {
  return with_path(
      {AT_FDCWD, path}, [&](const char* real) { return UROCE_NEXT(access)(real, mode); }, access_check(mode));
}

UROCE_INTERPOSE int euidaccess(const char* path, int mode) noexcept {
  return with_path(
      {AT_FDCWD, path}, [&](const char* real) { return UROCE_NEXT(euidaccess)(real, mode); }, access_check(mode));
}

UROCE_INTERPOSE int faccessat(int directory, const char* path, int mode, int flags) noexcept {
  return with_path(
      {directory, path, flags}, [&](const char* real) { return UROCE_NEXT(faccessat)(directory, real, mode, flags); },
      access_check(mode));
}

UROCE_INTERPOSE ssize_t getxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  return with_path(
      {AT_FDCWD, path}, [&](const char* real) { return UROCE_NEXT(getxattr)(real, name, value, size); }, no_attribute);
}

UROCE_INTERPOSE ssize_t lgetxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  return with_path(
      {AT_FDCWD, path, AT_SYMLINK_NOFOLLOW},
      [&](const char* real) { return UROCE_NEXT(lgetxattr)(real, name, value, size); }, no_attribute);
}

UROCE_INTERPOSE ssize_t listxattr(const char* path, char* list, size_t size) noexcept {
  return with_path(
      {AT_FDCWD, path}, [&](const char* real) { return UROCE_NEXT(listxattr)(real, list, size); }, no_attributes);
}

UROCE_INTERPOSE ssize_t llistxattr(const char* path, char* list, size_t size) noexcept {
  return with_path(
      {AT_FDCWD, path, AT_SYMLINK_NOFOLLOW}, [&](const char* real) { return UROCE_NEXT(llistxattr)(real, list, size); },
      no_attributes);
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
