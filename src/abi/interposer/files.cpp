// Opening, inspecting and resolving a path. On a 64-bit system each "64" function is its plain twin.
#undef _FORTIFY_SOURCE
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "abi/interposer/virtual_path.h"

using namespace uroce::interposer;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
int __open_2(const char* path, int flags);
int __openat_2(int directory, const char* path, int flags);
}

namespace {

// A file's contents come from a memfd, so they are current and nothing is left on disk.
int open_virtual(const char* path, int flags) {
  const auto entry = find_entry(path, (flags & O_NOFOLLOW) == 0);
  if (!entry) return -1;
  if (entry->kind != SysfsEntry::Kind::kFile) return UROCE_NEXT(open)(stand_in(*entry).c_str(), flags & ~O_CREAT);
  if ((flags & (O_ACCMODE | O_DIRECTORY)) != O_RDONLY) {
    errno = (flags & O_DIRECTORY) != 0 ? ENOTDIR : EACCES;
    return -1;
  }
  const int file = memfd_create("uroce-sysfs", (flags & O_CLOEXEC) != 0 ? MFD_CLOEXEC : 0);
  if (file < 0 || pwrite(file, entry->text.data(), entry->text.size(), 0) >= 0) return file;
  close(file);
  return -1;
}

mode_t mode_argument(int flags, va_list arguments) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
}

bool follows(int flags) { return (flags & AT_SYMLINK_NOFOLLOW) == 0; }

}  // namespace

UROCE_INTERPOSE int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = mode_argument(flags, arguments);
  va_end(arguments);
  return is_virtual(path) ? open_virtual(path, flags) : UROCE_NEXT(open)(path, flags, mode);
}

UROCE_INTERPOSE int openat(int directory, const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = mode_argument(flags, arguments);
  va_end(arguments);
  return is_virtual(path) ? open_virtual(path, flags) : UROCE_NEXT(openat)(directory, path, flags, mode);
}

UROCE_INTERPOSE int __open_2(const char* path, int flags) {
  return is_virtual(path) ? open_virtual(path, flags) : UROCE_NEXT(__open_2)(path, flags);
}

UROCE_INTERPOSE int __openat_2(int directory, const char* path, int flags) {
  return is_virtual(path) ? open_virtual(path, flags) : UROCE_NEXT(__openat_2)(directory, path, flags);
}

UROCE_INTERPOSE FILE* fopen(const char* path, const char* mode) {
  if (!is_virtual(path)) return UROCE_NEXT(fopen)(path, mode);
  const int access = mode[0] == 'r' && std::strchr(mode, '+') == nullptr ? O_RDONLY : O_RDWR;
  const int file = open_virtual(path, access | (std::strchr(mode, 'e') != nullptr ? O_CLOEXEC : 0));
  return file < 0 ? nullptr : fdopen(file, mode);
}

UROCE_INTERPOSE int stat(const char* path, struct stat* status) noexcept {
  return with_real_path(path, true, [&](const char* real) { return UROCE_NEXT(stat)(real, status); });
}

UROCE_INTERPOSE int lstat(const char* path, struct stat* status) noexcept {
  return with_real_path(path, false, [&](const char* real) { return UROCE_NEXT(lstat)(real, status); });
}

UROCE_INTERPOSE int fstatat(int directory, const char* path, struct stat* status, int flags) noexcept {
  return with_real_path(path, follows(flags),
                        [&](const char* real) { return UROCE_NEXT(fstatat)(directory, real, status, flags); });
}

UROCE_INTERPOSE int statx(int directory, const char* path, int flags, unsigned mask, struct statx* status) noexcept {
  return with_real_path(path, follows(flags),
                        [&](const char* real) { return UROCE_NEXT(statx)(directory, real, flags, mask, status); });
}

// What programs built against glibc 2.32 or older call.
UROCE_INTERPOSE int __xstat(int /*version*/, const char* path, struct stat* status) { return stat(path, status); }
UROCE_INTERPOSE int __lxstat(int /*version*/, const char* path, struct stat* status) { return lstat(path, status); }
UROCE_INTERPOSE int __fxstatat(int /*version*/, int directory, const char* path, struct stat* status, int flags) {
  return fstatat(directory, path, status, flags);
}

UROCE_INTERPOSE int access(const char* path, int mode) noexcept {
  return with_real_path(path, true, [&](const char* real) { return UROCE_NEXT(access)(real, mode); });
}

UROCE_INTERPOSE int euidaccess(const char* path, int mode) noexcept {
  return with_real_path(path, true, [&](const char* real) { return UROCE_NEXT(euidaccess)(real, mode); });
}

UROCE_INTERPOSE int faccessat(int directory, const char* path, int mode, int flags) noexcept {
  return with_real_path(path, follows(flags),
                        [&](const char* real) { return UROCE_NEXT(faccessat)(directory, real, mode, flags); });
}

UROCE_INTERPOSE ssize_t getxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  return with_real_path(path, true, [&](const char* real) { return UROCE_NEXT(getxattr)(real, name, value, size); });
}

UROCE_INTERPOSE ssize_t lgetxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  return with_real_path(path, false, [&](const char* real) { return UROCE_NEXT(lgetxattr)(real, name, value, size); });
}

UROCE_INTERPOSE int chdir(const char* path) noexcept {
  return with_real_path(path, true, [](const char* real) { return UROCE_NEXT(chdir)(real); });
}

UROCE_INTERPOSE ssize_t readlinkat(int directory, const char* path, char* buffer, size_t size) noexcept {
  if (!is_virtual(path)) return UROCE_NEXT(readlinkat)(directory, path, buffer, size);
  const auto entry = find_entry(path, false);
  if (entry && entry->kind == SysfsEntry::Kind::kLink) return static_cast<ssize_t>(entry->text.copy(buffer, size));
  if (entry) errno = EINVAL;
  return -1;
}

UROCE_INTERPOSE ssize_t readlink(const char* path, char* buffer, size_t size) noexcept {
  return readlinkat(AT_FDCWD, path, buffer, size);
}

UROCE_INTERPOSE char* realpath(const char* path, char* resolved) noexcept {
  if (!is_virtual(path)) return UROCE_NEXT(realpath)(path, resolved);
  const auto entry = find_entry(path, true);
  if (!entry) return nullptr;
  return resolved == nullptr ? strdup(entry->path.c_str())
                             : static_cast<char*>(std::memcpy(resolved, entry->path.c_str(), entry->path.size() + 1));
}

UROCE_INTERPOSE char* __realpath_chk(const char* path, char* resolved, size_t /*size*/) {
  return realpath(path, resolved);
}
UROCE_INTERPOSE char* canonicalize_file_name(const char* path) noexcept { return realpath(path, nullptr); }
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
