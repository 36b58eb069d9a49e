// Listing a directory. A virtual one is a real stream on its stand-in, whose entries we replace.
#include <dirent.h>
#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "abi/interposer/virtual_path.h"

using namespace uroce::interposer;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
namespace {

struct Listing {
  std::vector<std::string> names;
  size_t next = 0;
  dirent current{};
};

constinit std::mutex mutex;
constinit std::atomic<size_t> open_listings = 0;

std::map<DIR*, Listing>& listings() {
  static auto* const all = new std::map<DIR*, Listing>;
  return *all;
}

Listing* listing_of(DIR* stream) {
  if (open_listings == 0) return nullptr;
  const std::lock_guard lock{mutex};
  const auto found = listings().find(stream);
  return found == listings().end() ? nullptr : &found->second;
}

}  // namespace

UROCE_INTERPOSE DIR* opendir(const char* path) {
  if (!is_virtual(path)) return UROCE_NEXT(opendir)(path);
  auto entry = find_entry(path, true);
  DIR* stream = entry ? UROCE_NEXT(opendir)(stand_in(*entry).c_str()) : nullptr;
  if (stream == nullptr) return nullptr;
  entry->children.insert(entry->children.begin(), {".", ".."});
  const std::lock_guard lock{mutex};
  listings()[stream] = {std::move(entry->children)};
  ++open_listings;
  return stream;
}

UROCE_INTERPOSE dirent* readdir(DIR* stream) {
  Listing* listing = listing_of(stream);
  if (listing == nullptr) return UROCE_NEXT(readdir)(stream);
  if (listing->next == listing->names.size()) return nullptr;
  listing->current = {listing->next + 1, 0, sizeof(dirent), DT_UNKNOWN, {}};
  listing->names[listing->next++].copy(listing->current.d_name, NAME_MAX);
  return &listing->current;
}

UROCE_INTERPOSE void rewinddir(DIR* stream) noexcept {
  if (Listing* listing = listing_of(stream)) listing->next = 0;
  UROCE_NEXT(rewinddir)(stream);
}

UROCE_INTERPOSE int closedir(DIR* stream) {
  if (open_listings != 0) {
    const std::lock_guard lock{mutex};
    open_listings -= listings().erase(stream);
  }
  return UROCE_NEXT(closedir)(stream);
}

// These two read directories inside the C library, past the functions above.

UROCE_INTERPOSE int scandir(const char* path, dirent*** list, int (*keep)(const dirent*),
                            int (*compare)(const dirent**, const dirent**)) {
  if (!is_virtual(path)) return UROCE_NEXT(scandir)(path, list, keep, compare);
  DIR* stream = opendir(path);
  if (stream == nullptr) return -1;
  std::vector<dirent*> kept;
  while (const dirent* entry = readdir(stream)) {
    if (keep == nullptr || keep(entry) != 0) kept.push_back(new (std::malloc(sizeof *entry)) dirent{*entry});
  }
  closedir(stream);
  if (compare != nullptr)
    std::ranges::sort(kept, [&](const dirent* a, const dirent* b) { return compare(&a, &b) < 0; });
  *list = static_cast<dirent**>(std::calloc(kept.size() + 1, sizeof(void*)));
  std::ranges::copy(kept, *list);
  return static_cast<int>(kept.size());
}

UROCE_INTERPOSE int glob(const char* pattern, int flags, int (*on_error)(const char*, int), glob_t* result) noexcept {
  if (is_virtual(pattern) && (flags & GLOB_ALTDIRFUNC) == 0) {
    flags |= GLOB_ALTDIRFUNC;
    result->gl_opendir = [](const char* path) -> void* { return opendir(path); };
    result->gl_readdir = [](void* stream) { return readdir(static_cast<DIR*>(stream)); };
    result->gl_closedir = [](void* stream) { closedir(static_cast<DIR*>(stream)); };
    result->gl_stat = stat;
    result->gl_lstat = lstat;
  }
  return UROCE_NEXT(glob)(pattern, flags, on_error, result);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
