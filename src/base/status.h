// How a refusal travels: returned as a Status on the data path, thrown as a Refusal elsewhere.
#pragma once

#include <cstdint>
#include <exception>
#include <string_view>

namespace uroce {

enum class Severity : uint8_t { kError, kWarning, kNote };
inline constexpr size_t kSeverities = 3;

constexpr std::string_view name_of(Severity severity) {
  return severity == Severity::kError ? "error" : (severity == Severity::kWarning ? "warning" : "note");
}

struct Rule {
  std::string_view id;
  int default_errno;  // 0 for a rule that shows in a completion or an event.
  std::string_view summary;
  std::string_view fix;
  Severity severity = Severity::kError;
  // Of one case of a rule, which NICs answer apart from its other cases. It is explained under the rule's id.
  const Rule* general = nullptr;
  std::string_view case_name = {};

  // In a profile's [rules].
  constexpr std::string_view key() const { return case_name.empty() ? id : case_name; }
};

struct [[nodiscard]] Status {
  const Rule* broken = nullptr;
  constexpr bool ok() const { return broken == nullptr; }
};

class Refusal : public std::exception {
 public:
  explicit Refusal(const Rule& rule) : rule_(&rule) {}
  const Rule& rule() const { return *rule_; }

 private:
  const Rule* rule_;
};

}  // namespace uroce
