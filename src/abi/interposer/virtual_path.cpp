#include "abi/interposer/virtual_path.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "abi/ibverbs/hooks.h"

namespace uroce::interposer {

bool is_virtual(const char* path) {
  // The C library declares most paths non-null, yet programs pass null to some calls.
  if (const char* volatile given = path; given == nullptr || path[0] != '/') return false;
  const std::string_view text{path};
  return std::ranges::any_of(verbs::kSysfsRoots, [&](std::string_view root) {
    return text.starts_with(root) && (text.size() == root.size() || text[root.size()] == '/');
  });
}

std::optional<SysfsEntry> find_entry(const char* path, bool follow) {
  SysfsEntry entry{};
  if (uroce_find_path(path, follow, &entry)) return entry;
  errno = ENOENT;
  return std::nullopt;
}

std::string stand_in(const SysfsEntry& entry) {
  if (entry.kind == SysfsEntry::Kind::kCharacterDevice) return "/dev/null";
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&stand_in), &library);
  std::string tree{library.dli_fname};
  tree.resize(tree.rfind('/') + 1);
  tree += "tree";
  if (syscall(SYS_faccessat, AT_FDCWD, (tree + entry.path).c_str(), F_OK) == 0) return tree + entry.path;
  switch (entry.kind) {
    case SysfsEntry::Kind::kLink: return tree + "/sys/class/infiniband/uroce0";
    case SysfsEntry::Kind::kFile: return tree + "/sys/class/infiniband/uroce0/node_type";
    default: return tree + "/sys/class/infiniband/uroce0/device";
  }
}

}  // namespace uroce::interposer
