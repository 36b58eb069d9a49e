#include "profile/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <net/if.h>
#include <sys/resource.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "base/ids.h"
#include "profile/files.h"
#include "profile/keys.h"

namespace uroce {
namespace {

constexpr size_t kLongestName = 60;  // ibv_device::name holds 63, and a number may be added.

MemoryChoice parse_memory(std::string_view word) {
  if (word == "auto") return MemoryChoice::kAuto;
  if (word == "copy") return MemoryChoice::kCopy;
  if (word == "share") return MemoryChoice::kShare;
  throw SettingError(fmt::format("memory must be auto, copy or share, not '{}'", word));
}

size_t parse_number(std::string_view text, const char* what, size_t most) {
  size_t number = 0;
  if (std::from_chars(text.begin(), text.end(), number).ptr != text.end() || number < 1 || number > most) {
    throw SettingError(fmt::format("{} must be from 1 to {}, not '{}'", what, most, text));
  }
  return number;
}

bool parse_choice(std::string_view word, const char* what, std::string_view no, std::string_view yes) {
  if (word != no && word != yes) throw SettingError(fmt::format("{} must be {} or {}, not '{}'", what, no, yes, word));
  return word == yes;
}

WireSettings parse_wire(const std::function<std::string(const char*, const char*)>& value) {
  constexpr size_t kLastVlan = 4094;
  WireSettings wire{.netdev = value(variable::kNetdev, ""), .capture = value(variable::kPcap, "")};
  if (!wire.netdev.empty() && if_nametoindex(wire.netdev.c_str()) == 0)
    throw SettingError(fmt::format("there is no network interface '{}'; `ip link` lists them", wire.netdev));
  if (const std::string vlan = value(variable::kVlan, ""); !vlan.empty()) {
    wire.vlan = static_cast<uint16_t>(parse_number(vlan, "the VLAN", kLastVlan));
    if (wire.netdev.empty()) throw SettingError("a VLAN needs an interface; add --netdev");
  }
  wire.always = parse_choice(value(variable::kTransport, "auto"), "transport", "auto", "wire") || !wire.capture.empty();
  wire.segmentation_offload = parse_choice(value(variable::kGso, "on"), "gso", "off", "on");
  wire.cm_uses_roce_v1 = parse_choice(value(variable::kCmRoce, "v2"), "cm-roce", "v2", "v1");
  if (wire.cm_uses_roce_v1 && wire.netdev.empty()) throw SettingError("RoCE v1 needs an interface; add --netdev");
  return wire;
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

// A comma inside brackets or quotes is part of a value.
Words split_assignments(std::string_view text) {
  Words assignments{{}};
  char closer = 0;
  for (const char c : text) {
    if (closer == 0 && c == ',') {
      assignments.emplace_back();
      continue;
    }
    closer = closer != 0 ? (c == closer ? '\0' : closer) : (c == '[' ? ']' : (c == '"' ? c : '\0'));
    assignments.back() += c;
  }
  if (assignments.back().empty()) assignments.pop_back();
  return assignments;
}

std::optional<uint64_t> parse_seed(const std::string& text) {
  if (!text.empty() && !parse_unsigned(text))
    throw SettingError(fmt::format("the seed must be a whole number, not '{}'", text));
  return parse_unsigned(text);
}

std::optional<uint64_t> parse_memlock(std::string_view text) {
  if (text.empty()) return std::nullopt;
  if (rlimit limit{}; text == "ulimit" && getrlimit(RLIMIT_MEMLOCK, &limit) == 0) return limit.rlim_cur;
  if (const auto size = parse_size(text)) return size;
  throw SettingError(fmt::format("memlock must be ulimit, or a size such as 65536, 64K or 8M, not '{}'", text));
}

diag::Options parse_explanations(const std::function<std::string(const char*, const char*)>& value) {
  constexpr size_t kMostSuppressions = 10'000;
  diag::Options options{.log = value(variable::kLog, ""),
                        .quiet = value(variable::kQuiet, "0") != "0",
                        .backtrace = value(variable::kBacktrace, "0") != "0",
                        .break_on = split_at(',', value(variable::kBreakOn, ""))};
  for (const std::string& id : options.break_on) {
    if (id != "any") diag::rule_named(id);
  }
  for (const std::string& id : split_at(',', value(variable::kAllow, "")))
    options.suppressions.push_back({"--allow", &diag::rule_named(id), {}});
  for (const std::string& path : split_at(':', value(variable::kSuppressions, "")))
    std::ranges::move(diag::parse_suppressions(read_input(path), path), std::back_inserter(options.suppressions));
  if (options.suppressions.size() > kMostSuppressions)
    throw SettingError(fmt::format("there are over {} suppressions", kMostSuppressions));
  return options;
}

std::string fall_back(Description& description) {
  Words defaults;
  for (const auto& [key, statement] : description.statements()) {
    if (key.starts_with(kDefaultsPrefix))
      defaults.push_back(fmt::format("{} is {}", key.substr(kDefaultsPrefix.size()), text_of(key, statement.value)));
  }
  description.fall_back_to_driver_defaults();
  if (defaults.empty()) return fmt::format("{} states none of its own, so its limits stand", description.name);
  return fmt::format("{}", fmt::join(defaults, ", "));
}

}  // namespace

Settings read_settings(const std::function<const char*(const char*)>& lookup) {
  const auto value = [&](const char* name, const char* otherwise) -> std::string {
    const char* text = lookup(name);
    return text != nullptr && *text != '\0' ? text : otherwise;
  };
  Words notes;
  Description description = load_description(value(variable::kProfile, "generic"), &notes);
  for (const std::string& assignment : split_assignments(value(variable::kSet, "")))
    description.override_value(assignment);
  const std::vector<fault::Spec> faults = fault::parse_faults(value(variable::kFault, ""));
  const bool query_fails = std::ranges::find(faults, fault::Kind::kCapsQuery, &fault::Spec::kind) != faults.end();
  const std::string caps_fallback = query_fails ? fall_back(description) : "";
  Settings settings{
      .profile = description.profile(),
      .device_names = name_devices(value(variable::kDeviceName, "uroce0"),
                                   parse_number(value(variable::kDevices, "1"), "the number of devices", kMaxDevices)),
      .memory = parse_memory(value(variable::kMemory, "auto")),
      .wire = parse_wire(value),
      .explanations = parse_explanations(value),
      .strict = value(variable::kStrict, "0") != "0",
      .chaos = value(variable::kChaos, "0") != "0",
      .memlock = parse_memlock(value(variable::kMemlock, "")),
      .faults = faults,
      .seed = parse_seed(value(variable::kSeed, "")),
      .report_memory = value(variable::kReportMemory, ""),
      .caps_fallback = caps_fallback,
      .notes = notes,
  };
  settings.explanations.device_names = settings.device_names;
  // The floor hides our own slowness. It must not hide a delay that the user has asked for.
  if (std::ranges::find(faults, fault::Kind::kDelay, &fault::Spec::kind) != faults.end() &&
      description.find("min_ack_timeout_ms")->mark != Mark::kGiven)
    settings.profile.min_ack_timeout_ms = 0;
  fault::check_targets(faults, settings.device_names, settings.profile.phys_port_cnt);
  if (std::ranges::any_of(faults, fault::is_about_packets, &fault::Spec::kind)) settings.wire.always = true;
  return settings;
}

}  // namespace uroce
