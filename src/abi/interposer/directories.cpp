// Listing a folder. The stream is always the C library's own, and we replace its entries.
#include "abi/interposer/directories.h"

#include <pthread.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "abi/interposer/stand_in.h"
#include "abi/interposer/virtual_path.h"

using namespace uroce::interposer;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // Programs still call readdir_r.
namespace {

struct Listing {
  std::vector<dirent> entries;
  size_t next = 0;

  void add(std::string_view name, ino_t inode, unsigned char type) {
    dirent entry{inode, static_cast<off_t>(entries.size() + 1), sizeof(dirent), type, {}};
    name.copy(entry.d_name, NAME_MAX);
    entries.push_back(entry);
  }
};

constinit std::mutex mutex;
constinit std::atomic<size_t> open_listings = 0;

std::map<DIR*, Listing>& listings() {
  static auto* const all = [] {
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
    return new std::map<DIR*, Listing>;
  }();
  return *all;
}

Listing* listing_of(DIR* stream) {
  if (open_listings == 0) return nullptr;
  const std::lock_guard lock{mutex};
  const auto found = listings().find(stream);
  return found == listings().end() ? nullptr : &found->second;
}

DIR* list_in(DIR* stream, const SysfsEntry& folder) {
  if (stream == nullptr) return nullptr;
  Listing listing;
  if (folder.kind == Kind::kMerged) {
    while (const dirent* real = UROCE_NEXT(readdir)(stream)) {
      const std::string name{real->d_name};
      if (!name.starts_with(uroce::verbs::kHiddenPrefix) && !folder.children.contains(name))
        listing.add(name, real->d_ino, real->d_type);
    }
  } else {
    listing.add(".", inode_of(folder.path), DT_DIR);
    listing.add("..", inode_of(folder.path.substr(0, folder.path.rfind('/'))), DT_DIR);
  }
  for (const auto& [name, kind] : folder.children)
    listing.add(name, inode_of(folder.path + '/' + name), IFTODT(mode_of(kind)));
  auto& all = listings();
  const std::lock_guard lock{mutex};
  all[stream] = std::move(listing);
  ++open_listings;
  return stream;
}

DIR* merge_into(DIR* stream) {
  if (stream == nullptr) return nullptr;
  const auto entry = find_entry({dirfd(stream), "", AT_EMPTY_PATH});
  return entry && entry->kind == Kind::kMerged ? list_in(stream, *entry) : stream;
}

// The C library takes only a real folder, so the descriptor is one for as long as that takes.
DIR* stream_on(int stand_in, const SysfsEntry& folder) {
  if (folder.kind != Kind::kDirectory) return fail_with<DIR*>(ENOTDIR);
  const int kept = fcntl(stand_in, F_DUPFD_CLOEXEC, 0);
  const int root = kept < 0 ? -1 : UROCE_NEXT(open)("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR* stream = root >= 0 && dup3(root, stand_in, O_CLOEXEC) >= 0 ? UROCE_NEXT(fdopendir)(stand_in) : nullptr;
  const ErrnoKept error;
  if (kept >= 0) dup3(kept, stand_in, O_CLOEXEC);
  for (const int file : {root, kept}) {
    if (file >= 0) close(file);
  }
  return list_in(stream, folder);
}

}  // namespace

bool uroce::interposer::has_our_entries(DIR* stream) { return listing_of(stream) != nullptr; }

UROCE_INTERPOSE DIR* opendir(const char* path) {
  return with_path(
      {AT_FDCWD, path}, [](const char* real) { return merge_into(UROCE_NEXT(opendir)(real)); },
      [](const SysfsEntry& folder) {
        const int stand_in = open_stand_in(folder, true);
        DIR* stream = stand_in < 0 ? nullptr : stream_on(stand_in, folder);
        const ErrnoKept error;
        if (stream == nullptr && stand_in >= 0) close(stand_in);
        return stream;
      });
}

UROCE_INTERPOSE DIR* fdopendir(int directory) {
  return with_path(
      {directory, "", AT_EMPTY_PATH},
      [&](const char* /*real*/) { return merge_into(UROCE_NEXT(fdopendir)(directory)); },
      [&](const SysfsEntry& folder) { return stream_on(directory, folder); });
}

UROCE_INTERPOSE dirent* readdir(DIR* stream) {
  Listing* listing = listing_of(stream);
  if (listing == nullptr) return UROCE_NEXT(readdir)(stream);
  return listing->next < listing->entries.size() ? &listing->entries[listing->next++] : nullptr;
}

UROCE_INTERPOSE int readdir_r(DIR* stream, dirent* entry, dirent** result) {
  if (!has_our_entries(stream)) return UROCE_NEXT(readdir_r)(stream, entry, result);
  const dirent* next = readdir(stream);
  // The caller's buffer may end with the longest name, short of the structure's padding.
  if (next != nullptr) std::memcpy(entry, next, offsetof(dirent, d_name) + std::strlen(next->d_name) + 1);
  *result = next == nullptr ? nullptr : entry;
  return 0;
}

UROCE_INTERPOSE long telldir(DIR* stream) noexcept {
  const Listing* listing = listing_of(stream);
  return listing == nullptr ? UROCE_NEXT(telldir)(stream) : static_cast<long>(listing->next);
}

UROCE_INTERPOSE void seekdir(DIR* stream, long place) noexcept {
  Listing* listing = listing_of(stream);
  if (listing == nullptr) return UROCE_NEXT(seekdir)(stream, place);
  listing->next = place;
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
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
