#include "abi/interposer/virtual_path.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "abi/ibverbs/hooks.h"
#include "abi/interposer/stand_in.h"

namespace uroce::interposer {
namespace {

// The C library declares most paths non-null, yet programs pass null to some calls.
bool is_null(const char* path) {
  const char* volatile given = path;
  return given == nullptr;
}

// Takes off leading slashes, "." and "..", none of which leaves the root.
std::string_view below_root(std::string_view path) {
  for (;;) {
    const std::string_view name = path.substr(0, path.find('/'));
    if (path.empty() || (!name.empty() && name != "." && name != "..")) return path;
    path.remove_prefix(std::min(name.size() + 1, path.size()));
  }
}

bool starts_in_sys_or_dev(std::string_view absolute) {
  const std::string_view rest = below_root(absolute);
  const std::string_view top = rest.substr(0, rest.find('/'));
  return top == "sys" || top == "dev";
}

// Allocators read /sys as they start, so a path must name something of ours before we load the settings for it.
bool names_ours(std::string_view absolute) {
  constexpr std::array<std::string_view, 6> kMergedFolders{"dev",       "sys",         "sys/bus",
                                                           "sys/class", "sys/devices", "sys/devices/virtual"};
  if (!starts_in_sys_or_dev(absolute)) return false;
  const auto has = [&](std::string_view word) { return absolute.find(word) != std::string_view::npos; };
  std::string_view rest = below_root(absolute);
  while (rest.ends_with('/') || rest.ends_with("/.")) rest.remove_suffix(1);
  return has(verbs::kHiddenPrefix) || has("/pci") || has(verbs::kInstanceIdFile) ||
         std::ranges::find(kMergedFolders, rest) != kMergedFolders.end();
}

}  // namespace

bool must_look_first(PathAt at) {
  if (is_null(at.path)) return false;
  const std::string_view path{at.path};
  if (path.find(verbs::kHiddenPrefix) != std::string_view::npos || path.ends_with(verbs::kInstanceIdFile)) return true;
  // The folder that stands in for the working directory has a "." and a ".." of its own.
  return at.path[0] != '/' && at.directory == AT_FDCWD && may_be_in_stand_in();
}

std::optional<SysfsEntry> find_entry(PathAt at) {
  if (is_null(at.path)) return std::nullopt;
  const std::string_view path{at.path};
  if (path.empty() && (at.flags & AT_EMPTY_PATH) == 0) return std::nullopt;
  const ErrnoKept kept;
  const ShortPath base = path.starts_with('/') ? ShortPath{} : path_of(at.directory);
  if (path.starts_with('/') ? !names_ours(path) : base.text().empty()) return std::nullopt;
  if (!path.starts_with('/') && !base.is_ours) {
    ShortPath start = base;
    start.append("/");
    start.append(path);
    if (!names_ours(start.text())) return std::nullopt;
  }
  std::string absolute{base.text()};
  if (!path.empty()) absolute.append("/").append(path);
  SysfsEntry entry;
  const bool follow = (at.flags & AT_SYMLINK_NOFOLLOW) == 0 && !path.empty();
  if (!uroce_find_path(absolute.c_str(), follow, &entry)) return std::nullopt;
  return entry;
}

bool is_under_sys_or_dev(const char* path) {
  const ErrnoKept kept;
  ShortPath absolute = path[0] == '/' ? ShortPath{} : path_of(AT_FDCWD);
  absolute.append("/");
  absolute.append(path);
  return starts_in_sys_or_dev(absolute.text());
}

}  // namespace uroce::interposer
