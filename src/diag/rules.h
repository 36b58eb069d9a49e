#pragma once

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/status.h"

namespace uroce::rule {

#define UROCE_RULE(constant, id, error, summary, fix) inline constexpr Rule constant{id, error, summary, fix};
#define UROCE_WARNING(constant, id, summary, fix) \
  inline constexpr Rule constant{id, 0, summary, fix, Severity::kWarning};
#define UROCE_NOTE(constant, id, summary, fix) inline constexpr Rule constant{id, 0, summary, fix, Severity::kNote};
#define UROCE_CASE_WITH_ERRNO(constant, of, name, error) \
  inline constexpr Rule constant{(of).id, error, (of).summary, (of).fix, Severity::kError, &(of), name};
#define UROCE_CASE(constant, of, name) UROCE_CASE_WITH_ERRNO(constant, of, name, (of).default_errno)
#include "diag/rules.def"
#undef UROCE_CASE
#undef UROCE_CASE_WITH_ERRNO
#undef UROCE_NOTE
#undef UROCE_RULE
#undef UROCE_WARNING

inline constexpr std::array kCatalogue = {
#define UROCE_RULE(constant, ...) &(constant),
#define UROCE_WARNING UROCE_RULE
#define UROCE_NOTE UROCE_RULE
#define UROCE_CASE UROCE_RULE
#define UROCE_CASE_WITH_ERRNO UROCE_RULE
#include "diag/rules.def"
#undef UROCE_CASE
#undef UROCE_CASE_WITH_ERRNO
#undef UROCE_NOTE
#undef UROCE_RULE
#undef UROCE_WARNING
};

// A case has its rule's.
inline size_t position_of(const Rule& rule) {
  return std::ranges::find(kCatalogue, rule.general != nullptr ? rule.general : &rule) - kCatalogue.begin();
}

// What a correct program hears when it feels for a limit, fills a queue or waits for its server.
inline bool is_answer_to_probing(const Rule& rule) {
  constexpr std::array kAnswers{&kUnsupported,      &kObjectLimit,   &kRegionSize,    &kCqSize,      &kQueueCapacity,
                                &kInlineNotGranted, &kSendQueueFull, &kRecvQueueFull, &kCmPortTaken, &kCmNoListener};
  return std::ranges::find(kAnswers, &rule) != kAnswers.end();
}

}  // namespace uroce::rule
