// A profile as it is written: keys and values, each with where it came from.
#pragma once

#include <map>
#include <optional>
#include <variant>

#include "profile/profile.h"

namespace uroce {

using Value = std::variant<uint64_t, bool, std::string, Words>;

// How a value is known: seen on a device, read in its driver, assumed, or given by the user.
enum class Mark : uint8_t { kSeen, kDriver, kAssumed, kGiven };

struct Statement {
  Value value;
  Mark mark;
  std::string origin;  // FILE:LINE, or the option.
  unsigned layer = 0;  // Rises with each file or option that is laid over the others.
};

// Keys in tables are dotted: rules.send-state.
using Statements = std::map<std::string, Statement, std::less<>>;

class Description {
 public:
  std::string name;

  // Checks each key and value. Throws SettingError.
  void overlay(Statements statements);
  // `assignment` is KEY=VALUE.
  void override_value(std::string_view assignment);
  // What a driver does when the device does not answer its query.
  void fall_back_to_driver_defaults();
  // Writes in what gave way to a later limit, so that the statements can stand in one file. Throws SettingError.
  void settle();

  const Statements& statements() const { return statements_; }
  // For a key that is left to follow another, that other's statement. Null if there is neither.
  const Statement* find(std::string_view key) const;

  // Throws SettingError if two values are at odds.
  Profile profile() const;

 private:
  Statements statements_;
  unsigned layers_ = 0;
};

std::string_view name_of(Mark mark);
std::optional<Mark> mark_named(std::string_view word);

}  // namespace uroce
