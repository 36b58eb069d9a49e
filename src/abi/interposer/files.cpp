// Opening and resolving a path. On a 64-bit system each "64" function is its plain twin.
#undef _FORTIFY_SOURCE
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "abi/interposer/stand_in.h"
#include "abi/interposer/virtual_path.h"

using namespace uroce::interposer;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
int __open_2(const char* path, int flags);
int __openat_2(int directory, const char* path, int flags);
ssize_t __readlinkat_chk(int directory, const char* path, char* buffer, size_t size, size_t room) noexcept;
char* __getcwd_chk(char* buffer, size_t size, size_t room) noexcept;
}

namespace {

// 0 if it may be opened so.
int refusal_of_open(Kind kind, int flags) {
  const bool writes = (flags & O_PATH) == 0 && ((flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0);
  if ((flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL)) return EEXIST;
  if (kind == Kind::kDirectory) return writes || (flags & O_CREAT) != 0 ? EISDIR : 0;
  if ((flags & O_DIRECTORY) != 0) return ENOTDIR;
  if (kind == Kind::kLink && (flags & O_PATH) == 0) return ELOOP;
  return kind == Kind::kFile && writes ? EACCES : 0;
}

int open_entry(const SysfsEntry& entry, int flags) {
  if (const int error = refusal_of_open(entry.kind, flags)) return fail_with<int>(error);
  if (entry.kind == Kind::kCharacterDevice) return UROCE_NEXT(open)("/dev/null", flags & ~O_CREAT);
  return open_stand_in(entry, (flags & O_CLOEXEC) != 0);
}

template <class Real>
int open_at(int directory, const char* path, int flags, Real real) {
  return with_path(
      {directory, path, (flags & O_NOFOLLOW) != 0 ? AT_SYMLINK_NOFOLLOW : 0}, real,
      [flags](const SysfsEntry& entry) { return open_entry(entry, flags); }, (flags & O_CREAT) != 0);
}

mode_t mode_argument(int flags, va_list arguments) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
}

int flags_of_stream(const char* mode) {
  const int access = mode[0] == 'r' && std::strchr(mode, '+') == nullptr ? O_RDONLY : O_RDWR;
  return access | (std::strchr(mode, 'e') != nullptr ? O_CLOEXEC : 0);
}

// As getcwd gives its result.
char* copy_path(std::string_view path, char* buffer, size_t size) {
  if (buffer != nullptr && size == 0) return fail_with<char*>(EINVAL);
  if (size != 0 && size <= path.size()) return fail_with<char*>(ERANGE);
  if (buffer == nullptr) buffer = static_cast<char*>(std::malloc(std::max(size, path.size() + 1)));
  if (buffer != nullptr) buffer[path.copy(buffer, path.size())] = '\0';
  return buffer;
}

int enter(const SysfsEntry& entry) {
  return entry.kind == Kind::kDirectory ? enter_stand_in(entry) : fail_with<int>(ENOTDIR);
}

}  // namespace

UROCE_INTERPOSE int open(const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = mode_argument(flags, arguments);
  va_end(arguments);
  return open_at(AT_FDCWD, path, flags, [&](const char* real) { return UROCE_NEXT(open)(real, flags, mode); });
}

UROCE_INTERPOSE int openat(int directory, const char* path, int flags, ...) {
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = mode_argument(flags, arguments);
  va_end(arguments);
  return open_at(directory, path, flags,
                 [&](const char* real) { return UROCE_NEXT(openat)(directory, real, flags, mode); });
}

UROCE_INTERPOSE int __open_2(const char* path, int flags) {
  return open_at(AT_FDCWD, path, flags, [&](const char* real) { return UROCE_NEXT(__open_2)(real, flags); });
}

UROCE_INTERPOSE int __openat_2(int directory, const char* path, int flags) {
  return open_at(directory, path, flags,
                 [&](const char* real) { return UROCE_NEXT(__openat_2)(directory, real, flags); });
}

UROCE_INTERPOSE FILE* fopen(const char* path, const char* mode) {
  return with_path(
      {AT_FDCWD, path}, [&](const char* real) { return UROCE_NEXT(fopen)(real, mode); },
      [&](const SysfsEntry& entry) {
        const int file = open_entry(entry, flags_of_stream(mode));
        return file < 0 ? nullptr : fdopen(file, mode);
      },
      mode[0] != 'r');
}

// A failed freopen closes the stream, so the kernel cannot be asked first.
UROCE_INTERPOSE FILE* freopen(const char* path, const char* mode, FILE* stream) {
  const auto entry = find_entry({AT_FDCWD, path});
  if (!entry || entry->kind != Kind::kFile || mode[0] != 'r')
    return UROCE_NEXT(freopen)(entry && entry->kind == Kind::kReal ? entry->path.c_str() : path, mode, stream);
  const int file = open_entry(*entry, flags_of_stream(mode));
  if (file < 0) return nullptr;
  stream = UROCE_NEXT(freopen)(("/proc/self/fd/" + std::to_string(file)).c_str(), mode, stream);
  close(file);
  return stream;
}

UROCE_INTERPOSE ssize_t readlinkat(int directory, const char* path, char* buffer, size_t size) noexcept {
  return with_path(
      {directory, path, AT_SYMLINK_NOFOLLOW | (directory == AT_FDCWD ? 0 : AT_EMPTY_PATH)},
      [&](const char* real) { return UROCE_NEXT(readlinkat)(directory, real, buffer, size); },
      [&](const SysfsEntry& entry) {
        return entry.kind == Kind::kLink ? static_cast<ssize_t>(entry.text.copy(buffer, size))
                                         : fail_with<ssize_t>(EINVAL);
      });
}

UROCE_INTERPOSE ssize_t readlink(const char* path, char* buffer, size_t size) noexcept {
  return readlinkat(AT_FDCWD, path, buffer, size);
}

// Each of the C library's "chk" functions ends the program if `size` is more than `room`.
UROCE_INTERPOSE ssize_t __readlinkat_chk(int directory, const char* path, char* buffer, size_t size,
                                         size_t room) noexcept {
  return size > room ? UROCE_NEXT(__readlinkat_chk)(directory, path, buffer, size, room)
                     : readlinkat(directory, path, buffer, size);
}

UROCE_INTERPOSE ssize_t __readlink_chk(const char* path, char* buffer, size_t size, size_t room) noexcept {
  return __readlinkat_chk(AT_FDCWD, path, buffer, size, room);
}

UROCE_INTERPOSE char* realpath(const char* path, char* resolved) noexcept {
  return with_path(
      {AT_FDCWD, path}, [&](const char* real) { return UROCE_NEXT(realpath)(real, resolved); },
      [&](const SysfsEntry& entry) { return copy_path(entry.path, resolved, entry.path.size() + 1); });
}

UROCE_INTERPOSE char* __realpath_chk(const char* path, char* resolved, size_t /*size*/) noexcept {
  return realpath(path, resolved);
}
UROCE_INTERPOSE char* canonicalize_file_name(const char* path) noexcept { return realpath(path, nullptr); }

UROCE_INTERPOSE int chdir(const char* path) noexcept {
  return with_path(
      {AT_FDCWD, path}, [](const char* real) { return UROCE_NEXT(chdir)(real); }, enter);
}

UROCE_INTERPOSE int fchdir(int directory) noexcept {
  return with_path(
      {directory, "", AT_EMPTY_PATH}, [&](const char* /*real*/) { return UROCE_NEXT(fchdir)(directory); }, enter);
}

UROCE_INTERPOSE char* getcwd(char* buffer, size_t size) noexcept {
  const ShortPath here = may_be_in_stand_in() ? path_of(AT_FDCWD) : ShortPath{};
  return here.is_ours ? copy_path(here.text(), buffer, size) : UROCE_NEXT(getcwd)(buffer, size);
}

UROCE_INTERPOSE char* __getcwd_chk(char* buffer, size_t size, size_t room) noexcept {
  return size > room ? UROCE_NEXT(__getcwd_chk)(buffer, size, room) : getcwd(buffer, size);
}

UROCE_INTERPOSE char* get_current_dir_name() noexcept {
  return may_be_in_stand_in() ? getcwd(nullptr, 0) : UROCE_NEXT(get_current_dir_name)();
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
