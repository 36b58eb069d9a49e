// The functions that read folders inside the C library, where the interposer does not see it.
#include <ftw.h>
#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "abi/interposer/directories.h"
#include "abi/interposer/virtual_path.h"

using namespace uroce::interposer;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
namespace {

struct CloseStream {
  void operator()(DIR* stream) const { closedir(stream); }
};
using Stream = std::unique_ptr<DIR, CloseStream>;

Stream open_stream(int directory, const char* path) {
  const int folder = openat(directory, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  Stream stream{folder < 0 ? nullptr : fdopendir(folder)};
  if (folder >= 0 && !stream) close(folder);
  return stream;
}

// As nftw(3) describes it.
class TreeWalk {
 public:
  using Report = std::function<int(const char*, const struct stat*, int, FTW*)>;

  TreeWalk(Report report, int flags) : report_(std::move(report)), flags_(flags) {}

  int run(std::string root) {
    while (root.size() > 1 && root.ends_with('/')) root.pop_back();
    struct stat status {};
    if (lstat(root.c_str(), &status) != 0) return -1;
    start_ = open(".", O_PATH | O_CLOEXEC);
    const int result = visit(root, 0);
    if (has(FTW_CHDIR) && fchdir(start_) != 0) return -1;
    close(start_);
    return skips(result) ? 0 : result;
  }

 private:
  bool has(int flag) const { return (flags_ & flag) != 0; }
  bool skips(int result) const {
    return has(FTW_ACTIONRETVAL) && (result == FTW_SKIP_SUBTREE || result == FTW_SKIP_SIBLINGS);
  }

  int report(const std::string& path, const struct stat& status, int type, int level) {
    FTW place{static_cast<int>(path.rfind('/') + 1), level};
    if (has(FTW_CHDIR) && (fchdir(start_) != 0 || (place.base > 0 && chdir(path.substr(0, place.base).c_str()) != 0)))
      return -1;
    return report_(path.c_str(), &status, type, &place);
  }

  int visit(const std::string& path, int level) {  // NOLINT(misc-no-recursion)
    struct stat status {};
    if (fstatat(start_, path.c_str(), &status, has(FTW_PHYS) ? AT_SYMLINK_NOFOLLOW : 0) != 0)
      return report(path, status, fstatat(start_, path.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 ? FTW_SLN : FTW_NS,
                    level);
    if (level == 0) file_system_ = status.st_dev;
    if (has(FTW_MOUNT) && status.st_dev != file_system_) return 0;
    if (!S_ISDIR(status.st_mode)) return report(path, status, S_ISLNK(status.st_mode) ? FTW_SL : FTW_F, level);
    if (!has(FTW_PHYS) && !seen_.emplace(status.st_dev, status.st_ino).second) return 0;

    std::vector<std::string> names;
    if (const Stream stream = open_stream(start_, path.c_str())) {
      while (const dirent* entry = readdir(stream.get())) names.emplace_back(entry->d_name);
    } else {
      return report(path, status, FTW_DNR, level);
    }
    if (const int result = has(FTW_DEPTH) ? 0 : report(path, status, FTW_D, level)) return result;
    for (const std::string& name : names) {
      const int result = name == "." || name == ".." ? 0 : visit(std::string{path}.append("/").append(name), level + 1);
      if (result != 0 && !skips(result)) return result;
      if (result == FTW_SKIP_SIBLINGS) break;
    }
    return has(FTW_DEPTH) ? report(path, status, FTW_DP, level) : 0;
  }

  Report report_;
  int flags_;
  int start_ = AT_FDCWD;
  dev_t file_system_ = 0;
  std::set<std::pair<dev_t, ino_t>> seen_;
};

}  // namespace

UROCE_INTERPOSE int scandirat(int directory, const char* path, dirent*** list, int (*keep)(const dirent*),
                              int (*compare)(const dirent**, const dirent**)) {
  const Stream stream = open_stream(directory, path);
  if (!stream) return -1;
  if (!has_our_entries(stream.get())) return UROCE_NEXT(scandirat)(dirfd(stream.get()), ".", list, keep, compare);
  std::vector<dirent*> kept;
  while (const dirent* entry = readdir(stream.get())) {
    if (keep == nullptr || keep(entry) != 0) kept.push_back(new (std::malloc(sizeof *entry)) dirent{*entry});
  }
  if (compare != nullptr)
    std::ranges::stable_sort(kept, [&](const dirent* a, const dirent* b) { return compare(&a, &b) < 0; });
  *list = static_cast<dirent**>(std::calloc(kept.size() + 1, sizeof(void*)));
  std::ranges::copy(kept, *list);
  return static_cast<int>(kept.size());
}

UROCE_INTERPOSE int scandir(const char* path, dirent*** list, int (*keep)(const dirent*),
                            int (*compare)(const dirent**, const dirent**)) {
  return is_under_sys_or_dev(path) ? scandirat(AT_FDCWD, path, list, keep, compare)
                                   : UROCE_NEXT(scandir)(path, list, keep, compare);
}

UROCE_INTERPOSE int glob(const char* pattern, int flags, int (*on_error)(const char*, int), glob_t* result) noexcept {
  if ((flags & GLOB_ALTDIRFUNC) == 0 && is_under_sys_or_dev(pattern)) {
    flags |= GLOB_ALTDIRFUNC;
    result->gl_opendir = [](const char* path) -> void* { return opendir(path); };
    result->gl_readdir = [](void* stream) { return readdir(static_cast<DIR*>(stream)); };
    result->gl_closedir = [](void* stream) { closedir(static_cast<DIR*>(stream)); };
    result->gl_stat = [](const char* path, struct stat* status) { return stat(path, status); };
    result->gl_lstat = [](const char* path, struct stat* status) { return lstat(path, status); };
  }
  return UROCE_NEXT(glob)(pattern, flags, on_error, result);
}

UROCE_INTERPOSE int nftw(const char* root, __nftw_func_t report, int descriptors, int flags) {
  return is_under_sys_or_dev(root) ? TreeWalk{report, flags}.run(root)
                                   : UROCE_NEXT(nftw)(root, report, descriptors, flags);
}

UROCE_INTERPOSE int ftw(const char* root, __ftw_func_t report, int descriptors) {
  if (!is_under_sys_or_dev(root)) return UROCE_NEXT(ftw)(root, report, descriptors);
  const auto report_plainly = [report](const char* path, const struct stat* status, int type, FTW* /*place*/) {
    return report(path, status, type == FTW_SLN ? FTW_NS : type);
  };
  return TreeWalk{report_plainly, 0}.run(root);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
