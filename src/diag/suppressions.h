// Findings that the user, or we, know to be harmless. The file's form is valgrind's; docs/diagnostics.md has it.
#pragma once

#include "base/status.h"
#include "base/words.h"
#include "diag/call_site.h"

namespace uroce::diag {

struct Suppression {
  std::string name;
  const Rule* rule;  // Null for any.
  Words frames;      // Each "fun:", "obj:" or "src:" and a pattern, or "..." for any number of frames.

  bool concerns(const Rule& broken) const { return rule == nullptr || rule->id == broken.id; }
  bool matches(const CallSite& site) const;
};

// These two throw SettingError.
const Rule& rule_named(std::string_view id);
std::vector<Suppression> parse_suppressions(std::string_view text, std::string_view origin);

// Where middleware finds a limit by asking for too much, or goes by what it was granted.
const std::vector<Suppression>& known_probing();

// An entry that matches this finding.
std::string suppression_for(const Rule& rule, const CallSite& site);

}  // namespace uroce::diag
