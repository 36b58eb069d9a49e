// libefa.so.1.
#include "abi/efa/calls.h"
#include "base/export.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_CALL(result, name, parameters, arguments) \
  UROCE_EXPORT result name parameters { return uroce_##name arguments; }
// NOLINTEND(bugprone-macro-parentheses)
#include "abi/efa/calls.def"
