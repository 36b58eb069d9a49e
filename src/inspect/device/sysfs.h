// The files under /sys and /dev that programs expect of an RDMA device, computed when asked for.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace uroce::verbs {

inline constexpr std::string_view kClassPath = "/sys/class/infiniband";
inline constexpr std::string_view kVerbsClassPath = "/sys/class/infiniband_verbs";
inline constexpr std::string_view kDevicesPath = "/sys/devices/virtual/infiniband";
inline constexpr std::string_view kDevPath = "/dev/infiniband";
inline constexpr std::array kSysfsRoots{kClassPath, kVerbsClassPath, kDevicesPath, kDevPath};

struct SysfsEntry {
  enum class Kind : uint8_t { kDirectory, kFile, kLink, kCharacterDevice };
  Kind kind;
  std::string path;  // With links resolved.
  std::string text;  // A file's contents, or a link's target.
  std::vector<std::string> children;
};

// Needs the control lock. `follow` says whether a link at the path's end is followed.
std::optional<SysfsEntry> find_in_sysfs(const std::string& path, bool follow);

}  // namespace uroce::verbs
