// What the user chose. The launcher hands it to the library as environment variables.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "diag/options.h"
#include "inspect/fault/spec.h"
#include "profile/profile.h"

namespace uroce {

namespace variable {
inline constexpr const char* kProfile = "UROCE_PROFILE";
inline constexpr const char* kSet = "UROCE_SET";  // KEY=VALUE, separated by commas.
inline constexpr const char* kDeviceName = "UROCE_DEVICE_NAME";
inline constexpr const char* kDevices = "UROCE_DEVICES";
inline constexpr const char* kMemory = "UROCE_MEMORY";
inline constexpr const char* kNetdev = "UROCE_NETDEV";
inline constexpr const char* kVlan = "UROCE_VLAN";
inline constexpr const char* kTransport = "UROCE_TRANSPORT";
inline constexpr const char* kGso = "UROCE_GSO";
inline constexpr const char* kCmRoce = "UROCE_CM_ROCE";
inline constexpr const char* kPcap = "UROCE_PCAP";
inline constexpr const char* kFault = "UROCE_FAULT";  // Separated by semicolons.
inline constexpr const char* kSeed = "UROCE_SEED";
inline constexpr const char* kStrict = "UROCE_STRICT";
inline constexpr const char* kChaos = "UROCE_CHAOS";
inline constexpr const char* kMemlock = "UROCE_MEMLOCK";
inline constexpr const char* kReportMemory = "UROCE_LEDGER";  // Between the launcher and the library only.
inline constexpr const char* kLog = "UROCE_LOG";
inline constexpr const char* kQuiet = "UROCE_QUIET";
inline constexpr const char* kAllow = "UROCE_ALLOW";                // Rule ids, separated by commas.
inline constexpr const char* kSuppressions = "UROCE_SUPPRESSIONS";  // Paths, separated by colons.
inline constexpr const char* kBreakOn = "UROCE_BREAK_ON";           // As kAllow.
inline constexpr const char* kBacktrace = "UROCE_BACKTRACE";
}  // namespace variable

enum class MemoryChoice : uint8_t { kAuto, kCopy, kShare };

struct WireSettings {
  std::string netdev;  // Empty if nothing may leave the host.
  uint16_t vlan;       // 0 for none.
  bool always;
  bool segmentation_offload;
  bool cm_uses_roce_v1;
  std::string capture;
};

struct Settings {
  Profile profile;
  std::vector<std::string> device_names;
  MemoryChoice memory;
  WireSettings wire;
  diag::Options explanations;
  bool strict;
  bool chaos;
  std::optional<uint64_t> memlock;
  std::vector<fault::Spec> faults;
  std::optional<uint64_t> seed;
  std::string report_memory;
  std::string caps_fallback;       // Under the caps-query fault, what the device has instead; else empty.
  std::vector<std::string> notes;  // On a pasted profile.
};

// `lookup` answers as getenv does. Throws SettingError.
Settings read_settings(const std::function<const char*(const char*)>& lookup);

}  // namespace uroce
