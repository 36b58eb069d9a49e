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
std::vector<std::string> lines_of(const Overview& overview);

}  // namespace uroce::cli
