// MemorySanitizer sees no store of ours, since uroce is not compiled for it. It would take our heap for uninitialised,
// and report that from the C library's functions that it intercepts. So under it, our libraries call those directly.
#include <string_view>

#include "base/imports.h"
#include "base/msan.h"

namespace uroce::interposer {
namespace {

// The sanitizer's allocator stays, since the C library frees with it. Its calloc gives initialised memory.
void* initialised_malloc(size_t size) { return calloc(1, size); }

void* initialised_aligned_alloc(size_t alignment, size_t size) {
  void* block = nullptr;
  if (posix_memalign(&block, alignment, size) == 0) __msan_unpoison(block, size);
  return block;
}

// It has to know of memory, threads, signal handlers and libraries.
bool stays_with_sanitizer(std::string_view name) {
  constexpr auto kStarts = std::to_array<std::string_view>({"calloc", "realloc", "free", "posix_memalign", "malloc_",
                                                            "mmap", "munmap", "shmat", "pthread_create", "pthread_join",
                                                            "fork", "sigaction", "dl", "__msan_", "__cxa_", "__tls_"});
  return std::ranges::any_of(kStarts, [&](std::string_view start) { return name.starts_with(start); });
}

[[gnu::constructor]] void bypass_memory_sanitizer() {
  if (__msan_unpoison == nullptr) return;
  const void* sanitizer = object_holding(reinterpret_cast<void*>(__msan_unpoison));
  void* interposer = dlopen("liburoce-interposer.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const auto choose = [&](const char* name, bool /*is_its_own*/, const void* target) -> void* {
    if (object_holding(target) != sanitizer || stays_with_sanitizer(name)) return nullptr;
    if (name == std::string_view{"malloc"}) return reinterpret_cast<void*>(initialised_malloc);
    if (name == std::string_view{"aligned_alloc"}) return reinterpret_cast<void*>(initialised_aligned_alloc);
    return dlsym(interposer, name);
  };
  for (void* library : {interposer, dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD)}) {
    link_map* object = nullptr;
    if (library != nullptr && dlinfo(library, RTLD_DI_LINKMAP, &object) == 0) Imports{*object}.rebind(choose);
  }
}

}  // namespace
}  // namespace uroce::interposer
