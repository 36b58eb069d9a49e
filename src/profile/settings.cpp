#include "profile/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "base/ids.h"

namespace uroce {
namespace {

constexpr size_t kLongestName = 60;  // ibv_device::name holds 63, and a number may be added.

MemoryChoice parse_memory(std::string_view word) {
  if (word == "auto") return MemoryChoice::kAuto;
  if (word == "copy") return MemoryChoice::kCopy;
  if (word == "share") return MemoryChoice::kShare;
  throw SettingError(fmt::format("memory must be auto, copy or share, not '{}'", word));
}

size_t parse_device_count(std::string_view text) {
  size_t count = 0;
  if (std::from_chars(text.begin(), text.end(), count).ptr != text.end() || count < 1 || count > kMaxDevices) {
    throw SettingError(fmt::format("the number of devices must be from 1 to {}, not '{}'", kMaxDevices, text));
  }
  return count;
}

// Later devices count on from the first one's number: mlx5_2, mlx5_3.
std::vector<std::string> name_devices(const std::string& first, size_t count) {
  const auto allowed = [](unsigned char c) { return c < 128 && (std::isalnum(c) != 0 || c == '_' || c == '-'); };
  if (first.size() > kLongestName || !std::ranges::all_of(first, allowed)) {
    throw SettingError(
        fmt::format("a device name is up to {} letters, digits, '_' and '-', not '{}'", kLongestName, first));
  }
  constexpr size_t kLongestNumber = 9;
  const size_t digits = std::min(first.size() - (first.find_last_not_of("0123456789") + 1), kLongestNumber);
  const std::string stem = first.substr(0, first.size() - digits);
  const size_t number = digits == 0 ? 0 : std::stoul(first.substr(stem.size()));
  std::vector<std::string> names{first};
  while (names.size() < count)
    names.push_back(fmt::format("{}{:0{}}", stem, number + names.size(), std::max<size_t>(digits, 1)));
  return names;
}

}  // namespace

Settings read_settings(const std::function<const char*(const char*)>& lookup) {
  const auto value = [&](const char* name, const char* otherwise) -> std::string {
    const char* text = lookup(name);
    return text != nullptr && *text != '\0' ? text : otherwise;
  };
  Profile profile = builtin_profile(value(variable::kProfile, "generic"));
  std::istringstream overrides{value(variable::kSet, "")};
  for (std::string assignment; std::getline(overrides, assignment, ',');) override_value(profile, assignment);
  return {
      .profile = profile,
      .device_names =
          name_devices(value(variable::kDeviceName, "uroce0"), parse_device_count(value(variable::kDevices, "1"))),
      .memory = parse_memory(value(variable::kMemory, "auto")),
      .log = value(variable::kLog, ""),
      .quiet = value(variable::kQuiet, "0") != "0",
  };
}

}  // namespace uroce
