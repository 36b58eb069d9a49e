#include "profile/outcomes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/error_names.h"
#include "diag/rules.h"

namespace uroce {
namespace {

using namespace rule;
using When = Outcome::When;

// Checked at the post, where a NIC may instead accept the request and fail it.
constexpr std::array kDeferrable{&kSendOpcode,      &kSendAtomic,       &kSendOpcodeForType, &kSendSgeLimit,
                                 &kSendInlineLimit, &kSendInlineOpcode, &kSendLength,        &kSendAh,
                                 &kSendAhDomain,    &kSendReadDepth,    &kAtomicBuffer,      &kSendLocalKey,
                                 &kSendLocalRange};
// Found while the request is carried out, where a NIC may instead look at the post.
constexpr std::array kAdvanceable{&kAtomicAlignment, &kDatagramLength};
constexpr std::array kIgnorable{
    &kSendSgeLimit,   &kSendLocalKey,  &kSendInError,    &kRecvInError,    &kDatagramLength,    &kGidUnreachable,
    &kRegionTooLarge, &kQpPkeyIndex,   &kSendLocalRange, &kResponderDepth, &kPathMtuRange,      &kSendState,
    &kRecvState,      &kSendReadDepth, &kSendAhDomain,   &kSendSolicited,  &kArmSolicited,      &kArmChannel,
    &kQkeyPrivileged, &kRegionEmpty,   &kReadResources,  &kSrqEmpty,       &kSendBuilderUnasked};
// Older profile files gave these cases their rule's outcome, whatever it was.
constexpr std::array kFollowingTheirRule{&kSendOpcodeForType, &kSendAhDomain};

// By ibv_wc_status.
constexpr auto kStatuses = std::to_array<std::string_view>({"", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "", "LOC_PROT_ERR", "",
                                                            "MW_BIND_ERR", "", "LOC_ACCESS_ERR", "REM_INV_REQ_ERR"});

bool is_among(const auto& rules, const Rule& wanted) { return std::ranges::find(rules, &wanted) != rules.end(); }
bool is_adjustable(const Rule& candidate) { return candidate.default_errno != 0 || is_among(kAdvanceable, candidate); }

// Other calls set errno, which has no sign.
bool is_of_posting(const Rule& candidate) {
  return candidate.id.starts_with("send-") || candidate.id.starts_with("recv-") || candidate.id.starts_with("arm-") ||
         is_among(kDeferrable, candidate) || is_among(kAdvanceable, candidate);
}

int error_named(std::string_view name) {
  for (int error = 1; error <= EHWPOISON; ++error) {
    if (const char* known = errno_name(error); known != nullptr && name == known) return error;
  }
  return 0;
}

}  // namespace

std::vector<std::string_view> adjustable_rules() {
  std::vector<std::string_view> names;
  for (const Rule* candidate : kCatalogue) {
    if (is_adjustable(*candidate)) names.push_back(candidate->key());
  }
  return names;
}

const Rule* adjustable_rule(std::string_view key) {
  const auto* found = std::ranges::find(kCatalogue, key, &Rule::key);
  return found != kCatalogue.end() && is_adjustable(**found) ? *found : nullptr;
}

Outcome parse_outcome(const Rule& rule, std::string_view word) {
  const bool negative = word.starts_with('-') && is_of_posting(rule);
  if (const int error = error_named(word.substr(negative ? 1 : 0)); error != 0)
    return {When::kAtCall, negative ? -error : error};
  if (word == "ignore" && is_among(kIgnorable, rule)) return {When::kNever, 0};
  if (word == "completion" && is_among(kAdvanceable, rule)) return {When::kInCompletion, 0};
  const auto* status = std::ranges::find(kStatuses, word);
  if (!word.empty() && status != kStatuses.end() && is_among(kDeferrable, rule))
    return {When::kInCompletion, static_cast<int>(status - kStatuses.begin())};
  throw SettingError(fmt::format("rules.{} takes an error name such as EINVAL{}{}{}{}, not '{}'", rule.key(),
                                 is_of_posting(rule) ? " or -EINVAL" : "",
                                 is_among(kDeferrable, rule) ? ", or a local status such as LOC_QP_OP_ERR" : "",
                                 is_among(kAdvanceable, rule) ? ", or completion" : "",
                                 is_among(kIgnorable, rule) ? ", or ignore" : "", word));
}

std::string usual_outcome(const Rule& rule) {
  return rule.default_errno == 0 ? "completion" : errno_name(rule.default_errno);
}

Outcome Profile::outcome(const Rule& rule) const {
  for (const auto& [stated, result] : outcomes) {
    if (stated == &rule) return result;
  }
  if (rule.general != nullptr && rule.default_errno == rule.general->default_errno) {
    // A case takes its rule's error number, and never the leniency that was meant for the rule's other cases.
    if (const Outcome shared = outcome(*rule.general);
        shared.when == When::kAtCall || is_among(kFollowingTheirRule, rule))
      return shared;
  }
  return {rule.default_errno == 0 ? When::kInCompletion : When::kAtCall, rule.default_errno};
}

}  // namespace uroce
