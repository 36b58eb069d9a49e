#pragma once

#include "base/efadv_abi.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_CALL(result, name, parameters, arguments) \
  extern "C" [[gnu::visibility("default")]] result uroce_##name parameters;
// NOLINTEND(bugprone-macro-parentheses)
#include "abi/efa/calls.def"
#undef UROCE_CALL
