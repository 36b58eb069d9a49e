#pragma once

#include <rdma/rdma_cma.h>

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_CALL(result, name, parameters, arguments) \
  extern "C" [[gnu::visibility("default")]] result uroce_##name parameters;
// NOLINTEND(bugprone-macro-parentheses)
#include "abi/rdmacm/calls.def"
#undef UROCE_CALL

// True, with errno set, if a fault fails this call.
extern "C" [[gnu::visibility("default")]] bool uroce_fails_call(const char* call) noexcept;
// Explains, sets errno and returns -1.
extern "C" [[gnu::visibility("default")]] int uroce_refuse_rsocket(const char* call);
