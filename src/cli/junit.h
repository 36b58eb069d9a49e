#pragma once

#include <span>

#include "cli/child.h"

namespace uroce::cli {

struct TestCase {
  std::string name;
  ChildResult result;
  std::string finding;  // The first line of the first explanation; empty if there was none.
  std::string traffic;  // "no traffic", or how much.
  bool moved_nothing = false;
  std::string objection;  // Why it fails although the command succeeded, or empty.

  bool passed() const { return result.passed() && objection.empty(); }
  // As `uroce run` would exit.
  std::string verdict() const { return result.passed() && !passed() ? "exit 3" : result.verdict(); }
};

std::string junit_xml(std::string_view suite, std::span<const TestCase> cases);

}  // namespace uroce::cli
