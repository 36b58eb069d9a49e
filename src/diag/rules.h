#pragma once

#include <array>
#include <cerrno>

#include "base/status.h"

namespace uroce::rule {

#define UROCE_RULE(constant, id, error, fix) inline constexpr Rule constant{id, error, fix};
#define UROCE_WARNING(constant, id, fix) inline constexpr Rule constant{id, 0, fix, Severity::kWarning};
#include "diag/rules.def"
#undef UROCE_RULE
#undef UROCE_WARNING

inline constexpr std::array kCatalogue = {
#define UROCE_RULE(constant, ...) &(constant),
#define UROCE_WARNING(constant, ...) &(constant),
#include "diag/rules.def"
#undef UROCE_RULE
#undef UROCE_WARNING
};

}  // namespace uroce::rule
