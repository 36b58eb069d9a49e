#include "abi/interposer/stand_in.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>

namespace uroce::interposer {
namespace {

using Kind = verbs::SysfsEntry::Kind;

// A stand-in's name is this, then the path with kSlash for each slash. A folder's ends in kUnique, filled in.
constexpr std::string_view kMark = "uroce-sysfs=";
constexpr char kSlash = '|';
constexpr std::string_view kUnique = "=XXXXXX";
constexpr std::string_view kDeleted = " (deleted)";

enum class Whereabouts : uint8_t { kUnknown, kReal, kMaybeOurs };
// Never goes back to kReal, because the child of a vfork shares it and has a working directory of its own.
constinit std::atomic<Whereabouts> whereabouts = Whereabouts::kUnknown;

std::string name_for(std::string path) {
  std::ranges::replace(path, '/', kSlash);
  return std::string{kMark} + path;
}

}  // namespace

ShortPath path_of(int descriptor) {
  std::array<char, 48> link{"/proc/thread-self/cwd"};
  if (descriptor != AT_FDCWD) {
    const size_t start = std::string_view{"/proc/self/fd/"}.copy(link.data(), link.size());
    *std::to_chars(link.data() + start, link.data() + link.size() - 1, descriptor).ptr = '\0';
  }
  ShortPath path;
  const long size = syscall(SYS_readlinkat, AT_FDCWD, link.data(), path.letters.data(), path.letters.size());
  if (size <= 0 || static_cast<size_t>(size) == path.letters.size()) return {};
  path.size = size;
  const size_t mark = path.text().rfind(kMark);
  if (mark == std::string_view::npos || !path.text().ends_with(kDeleted)) return path;

  std::string_view name = path.text().substr(mark + kMark.size());
  name.remove_suffix(kDeleted.size());
  if (descriptor == AT_FDCWD) name.remove_suffix(std::min(kUnique.size(), name.size()));
  ShortPath ours{.is_ours = true};
  ours.append(name);
  std::ranges::replace(ours.letters, kSlash, '/');
  return ours;
}

int open_stand_in(const verbs::SysfsEntry& entry, bool close_on_exec) {
  const int file = memfd_create(name_for(entry.path).c_str(), MFD_ALLOW_SEALING | (close_on_exec ? MFD_CLOEXEC : 0));
  if (file < 0) return -1;
  if (pwrite(file, entry.text.data(), entry.text.size(), 0) >= 0 &&
      fchmod(file, S_ISVTX | (mode_of(entry.kind) & ACCESSPERMS)) == 0 &&
      fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) == 0)
    return file;
  const ErrnoKept kept;
  close(file);
  return -1;
}

int enter_stand_in(const verbs::SysfsEntry& folder) {
  const char* chosen = secure_getenv("TMPDIR");
  for (const char* place : {"/dev/shm", "/tmp", chosen != nullptr && chosen[0] == '/' ? chosen : "/var/tmp"}) {
    std::string path = std::string{place} + '/' + name_for(folder.path) + std::string{kUnique};
    if (mkdtemp(path.data()) == nullptr) continue;
    whereabouts = Whereabouts::kMaybeOurs;
    const auto result = static_cast<int>(syscall(SYS_chdir, path.c_str()));
    rmdir(path.c_str());
    return result;
  }
  return -1;
}

bool may_be_in_stand_in() {
  if (Whereabouts unknown = Whereabouts::kUnknown; whereabouts == unknown) {
    const ErrnoKept kept;
    whereabouts.compare_exchange_strong(unknown,
                                        path_of(AT_FDCWD).is_ours ? Whereabouts::kMaybeOurs : Whereabouts::kReal);
  }
  return whereabouts == Whereabouts::kMaybeOurs;
}

bool is_mode_of_stand_in(mode_t mode, nlink_t links) { return S_ISREG(mode) && (mode & S_ISVTX) != 0 && links <= 1; }

mode_t mode_of(Kind kind) {
  switch (kind) {
    case Kind::kFile: return S_IFREG | 0444;
    case Kind::kLink: return S_IFLNK | 0777;
    case Kind::kCharacterDevice: return S_IFCHR | 0666;
    default: return S_IFDIR | 0755;
  }
}

// Above every number that sysfs gives out.
ino_t inode_of(std::string_view path) { return std::hash<std::string_view>{}(path) >> 16 | ino_t{1} << 48; }

}  // namespace uroce::interposer
