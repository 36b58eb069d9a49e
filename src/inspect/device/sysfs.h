// The files under /sys and /dev that programs expect of an RDMA device, computed when asked for.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace uroce::verbs {

inline constexpr std::string_view kClassPath = "/sys/class/infiniband";
inline constexpr std::string_view kVerbsClassPath = "/sys/class/infiniband_verbs";

// The machine's own files of such a name are hidden, so that a program sees our devices and no others.
inline constexpr std::string_view kHiddenPrefix = "infiniband";

// On EFA, ours hides the machine's.
inline constexpr std::string_view kInstanceIdFile = "board_asset_tag";

// Where a path leads.
struct SysfsEntry {
  enum class Kind : uint8_t {
    kDirectory,
    kFile,
    kLink,
    kCharacterDevice,
    kMerged,  // A real folder that has `children` as well as its own.
    kReal,    // Not ours: the kernel knows whether it exists.
    kError,
  };
  Kind kind = Kind::kReal;
  int error = 0;
  bool last_name_is_missing = false;  // The error is ENOENT, and the folder is there.
  std::string path;                   // Past every link of ours.
  std::string text;                   // A file's contents, or a link's target.
  std::map<std::string, Kind> children;
};

// Needs the control lock. `path` is absolute. `follow` says whether a link at its end is followed.
SysfsEntry find_in_sysfs(std::string_view path, bool follow);

}  // namespace uroce::verbs
