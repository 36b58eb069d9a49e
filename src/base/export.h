// Defining the C functions of rdma-core's libraries.
#pragma once

#define UROCE_EXPORT extern "C" [[gnu::visibility("default")]]

// For one that only newer headers declare, with types that older ones lack. In C++ it has another name, so that the
// two declarations cannot clash.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define UROCE_EXPORT_UNDECLARED(result, name, parameters)    \
  UROCE_EXPORT result exported_##name parameters asm(#name); \
  result exported_##name parameters
// NOLINTEND(bugprone-macro-parentheses)
