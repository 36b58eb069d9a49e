// How a refusal travels: returned as a Status on the data path, thrown as a Refusal elsewhere.
#pragma once

#include <cstdint>
#include <exception>
#include <string_view>

namespace uroce {

enum class Severity : uint8_t { kError, kWarning };

struct Rule {
  std::string_view id;
  int default_errno;  // 0 for a rule that shows in a completion or an event.
  std::string_view fix;
  Severity severity = Severity::kError;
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
