// A fault as the user writes it: KIND:key=value,... docs/faults.md explains each word.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/words.h"

namespace uroce::fault {

enum class Kind : uint8_t {
  kDrop,
  kCorrupt,
  kDuplicate,
  kReorder,
  kDelay,
  kCall,
  kCompletion,
  kRnr,
  kCmReject,
  kCmTimeout,
  kCqOverflow,
  kSrqError,
  kPortDown,
  kPortUp,
  kDeviceFatal,
  kCapsQuery,
};

constexpr bool is_about_packets(Kind kind) { return kind <= Kind::kDelay; }
// These happen once, to the device, at a time or at a request.
constexpr bool is_incident(Kind kind) { return kind >= Kind::kCqOverflow && kind <= Kind::kDeviceFatal; }

struct Spec {
  Kind kind{};
  std::string text;

  // When.
  double rate = 1;
  uint64_t nth = 0;  // 0 for none.
  uint64_t count = UINT64_MAX;
  std::optional<Duration> after;
  std::optional<Duration> lasting;

  // Where. Empty or 0 for anywhere.
  std::string device;
  uint8_t port = 0;
  uint32_t qp_order = 0;
  uint32_t qpn = 0;
  std::string opcode;
  std::string name;
  std::string site;

  // What.
  std::optional<Duration> time;
  int error = ENOMEM;
  uint8_t status = 0;
  uint16_t reason = 28;
};

// `text` holds any number of them, separated by semicolons. Throws SettingError, which names the nearest valid word.
std::vector<Spec> parse_faults(std::string_view text);

// Throws SettingError if one names a device or a port that there is not.
void check_targets(const std::vector<Spec>& specs, const Words& devices, uint32_t ports);
bool depends_on_seed(const std::vector<Spec>& specs);

// The functions that a call fault can name.
bool can_fail(std::string_view function);

}  // namespace uroce::fault
