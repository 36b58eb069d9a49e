// Standing in for a function of the C library.
#pragma once

#include <dlfcn.h>

#include <atomic>

#define UROCE_INTERPOSE extern "C" [[gnu::visibility("default")]]

// The C library's function of this name, or null. No guard and no allocation, since an allocator may be the caller.
#define UROCE_NEXT(name)                                                                               \
  [] {                                                                                                 \
    static constinit std::atomic<void*> found = nullptr;                                               \
    if (found.load() == nullptr) found = dlsym(RTLD_NEXT, #name);                                      \
    return reinterpret_cast<decltype(&::name)>(found.load()); /* NOLINT(bugprone-macro-parentheses) */ \
  }()
