#pragma once

#include <array>
#include <cerrno>

#include "base/status.h"

namespace uroce::rule {

#define UROCE_RULE(constant, id, error, fix) inline constexpr Rule constant{id, error, fix};
#define UROCE_WARNING(constant, id, fix) inline constexpr Rule constant{id, 0, fix, Severity::kWarning};
#define UROCE_CASE(constant, of, name) \
  inline constexpr Rule constant{(of).id, (of).default_errno, (of).fix, Severity::kError, &(of), name};
#include "diag/rules.def"
#undef UROCE_CASE
#undef UROCE_RULE
#undef UROCE_WARNING

inline constexpr std::array kCatalogue = {
#define UROCE_RULE(constant, ...) &(constant),
#define UROCE_WARNING(constant, ...) &(constant),
#define UROCE_CASE(constant, ...) &(constant),
#include "diag/rules.def"
#undef UROCE_CASE
#undef UROCE_RULE
#undef UROCE_WARNING
};

}  // namespace uroce::rule
