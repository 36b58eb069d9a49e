// What the running processes say of themselves, for `stat` and `top`.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace uroce::cli {

using Overview = nlohmann::ordered_json;

Overview take_overview();
// Adds each QP's rates since an earlier one.
void add_rates(Overview& now, const Overview& before);
// Columns are left out, the least important first, until the lines fit the screen.
std::vector<std::string> lines_of(const Overview& overview, size_t screen = SIZE_MAX);

// "1.5M".
std::string scaled(double value);

}  // namespace uroce::cli
