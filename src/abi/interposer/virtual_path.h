// Shows the device's files under /sys and /dev, which the kernel does not have.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <optional>
#include <string>
#include <string_view>

#include "inspect/device/sysfs.h"

#define UROCE_INTERPOSE extern "C" [[gnu::visibility("default")]]

// The C library's function of this name. No guard and no allocation, since an allocator may be the caller.
#define UROCE_NEXT(name)                                                                               \
  [] {                                                                                                 \
    static constinit std::atomic<void*> found = nullptr;                                               \
    if (found.load() == nullptr) found = dlsym(RTLD_NEXT, #name);                                      \
    return reinterpret_cast<decltype(&::name)>(found.load()); /* NOLINT(bugprone-macro-parentheses) */ \
  }()

namespace uroce::interposer {

using verbs::SysfsEntry;

bool is_virtual(const char* path);

// Sets errno if there is none.
std::optional<SysfsEntry> find_entry(const char* path, bool follow);

// A real path of the same kind, in the tree that ships beside the libraries. That tree shows the default device.
std::string stand_in(const SysfsEntry& entry);

// Calls `use` with the path itself, or with the stand-in of a virtual one.
template <class Use>
auto with_real_path(const char* path, bool follow, Use use) -> decltype(use(path)) {
  if (!is_virtual(path)) return use(path);
  const auto entry = find_entry(path, follow);
  return entry ? use(stand_in(*entry).c_str()) : -1;
}

}  // namespace uroce::interposer
