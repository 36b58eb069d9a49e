// The [rules] table of a profile: which outcomes each rule can have, and their words.
#pragma once

#include "profile/profile.h"

namespace uroce {

// Their keys in the table.
std::vector<std::string_view> adjustable_rules();
// Null if there is none.
const Rule* adjustable_rule(std::string_view key);

// `word` is an error name such as -EINVAL, a completion status such as LOC_QP_OP_ERR, "completion" or "ignore".
// Throws SettingError if the rule cannot end that way.
Outcome parse_outcome(const Rule& rule, std::string_view word);

// The word for what happens under a profile that does not mention the rule.
std::string usual_outcome(const Rule& rule);

}  // namespace uroce
