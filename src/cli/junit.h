#pragma once

#include <span>

#include "cli/child.h"

namespace uroce::cli {

struct TestCase {
  std::string name;
  ChildResult result;
  std::string finding;  // The first line of the first explanation; empty if there was none.
};

std::string junit_xml(std::string_view suite, std::span<const TestCase> cases);

}  // namespace uroce::cli
