// The keys of a profile: what each may hold, and which field of Profile it fills.
#pragma once

#include <span>

#include "profile/description.h"

namespace uroce {

inline constexpr std::string_view kRulesPrefix = "rules.";
inline constexpr std::string_view kDefaultsPrefix = "driver_defaults.";

struct Key {
  enum class Kind : uint8_t { kDecimal, kHex, kFlag, kText, kChoice, kSet, kSequence, kPerDevice };
  std::string_view name;
  Kind kind;
  void (*store)(Profile& profile, const Key& key, const Value& value);
  uint64_t least = 0;
  uint64_t most = 0;
  std::string_view words;    // Separated by spaces. A word's place is its number or its bit; "-" holds a place.
  std::string_view follows;  // The key whose value it has unless it is stated after that one.
};

// In the order of `uroce profile show`.
std::span<const Key> keys();
// Null for a rule's key, and for one that does not exist.
const Key* find_key(std::string_view name);

// Throws SettingError, which names the nearest key or the values allowed. Gives the value in its usual form.
Value checked_value(std::string_view name, Value value);

// As TOML.
std::string text_of(std::string_view name, const Value& value);

}  // namespace uroce
