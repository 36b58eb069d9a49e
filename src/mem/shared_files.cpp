#include "mem/shared_files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <filesystem>

#include "base/linux_abi.h"

namespace uroce::mem {
namespace {

// Listing a file costs every peer a mapping. A program that registers for each request is left to the kernel.
constexpr std::chrono::milliseconds kShortLife{10};

Fd open_if_same(const std::filesystem::path& path, FileId wanted) {
  struct stat status {};
  Fd file{open(path.c_str(), O_PATH | O_CLOEXEC)};
  const bool same = file && fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) &&
                    FileId{status.st_dev, status.st_ino} == wanted;
  return same ? std::move(file) : Fd{};
}

// Following the link needs a privilege. Without it, the file must still have its name, or be open.
Fd open_again(const Area& area) {
  const std::string link =
      fmt::format("/proc/{}/map_files/{:x}-{:x}", kernel_thread_id(), area.range.begin, area.range.end);
  std::error_code ignored;
  if (Fd file = open_if_same(link, area.file)) return file;
  if (Fd file = open_if_same(std::filesystem::read_symlink(link, ignored), area.file)) return file;
  for (const auto& descriptor : std::filesystem::directory_iterator{"/proc/thread-self/fd", ignored}) {
    if (Fd file = open_if_same(descriptor, area.file)) return file;
  }
  return {};
}

// In whole pages. 0 for a file on a disk or a device.
uint64_t size_in_memory(const Fd& file) {
  struct statfs system {};
  struct stat status {};
  if (fstatfs(file.get(), &system) != 0 || fstat(file.get(), &status) != 0) return 0;
  return system.f_type == TMPFS_MAGIC || system.f_type == HUGETLBFS_MAGIC ? round_up(status.st_size, system.f_bsize)
                                                                          : 0;
}

}  // namespace

std::vector<Span> SharedFiles::share(Range region, const Areas& areas) {
  std::vector<Span> spans;
  for (const Area& area : areas) {
    if (!area.shared || (area.protection & PROT_WRITE) == 0 || area.file.inode == 0) continue;
    const Area part = area.within(region);
    const auto index = entry_for(area, part.offsets());
    if (!index) continue;
    const ListedFile& file = holds_[*index].file;
    spans.push_back({part.range, part.file_offset - file.offsets.begin - part.range.begin, file});
    ++holds_[*index].users;
  }
  return spans;
}

std::optional<size_t> SharedFiles::entry_for(const Area& area, Range offsets) {
  std::optional<size_t> vacant;
  for (size_t index = 0; index < holds_.size(); ++index) {
    const ListedFile& file = holds_[index].file;
    if (file.serial == 0) vacant = index;
    if (file.serial != 0 && file.id == area.file && offsets.within(file.offsets) == offsets) return index;
  }
  std::erase_if(shunned_, [now = Clock::now()](const auto& entry) { return entry.second < now; });
  if (!vacant || std::ranges::any_of(shunned_, [&](const auto& entry) { return entry.first == area.file; }))
    return std::nullopt;

  Fd path = open_again(area);
  // A peer that touched a page past the end of the file would get SIGBUS.
  const Range listed = area.offsets().within({0, size_in_memory(path)});
  if (offsets.within(listed) != offsets) {
    shun(area.file);
    return std::nullopt;
  }
  listings_ = listings_ % (UINT32_MAX / kListedFiles - 1) + 1;
  const ListedFile file{static_cast<uint32_t>(listings_ * kListedFiles + *vacant), path.get(), area.file, listed};
  holds_[*vacant] = {std::move(path), file, 0, Clock::now()};
  return vacant;
}

void SharedFiles::shun(FileId file) { shunned_.emplace_back(file, Clock::now() + kShortLife); }

void SharedFiles::release(const std::vector<Span>& spans) {
  for (const Span& span : spans) {
    const size_t index = span.file.serial % kListedFiles;
    if (--holds_[index].users != 0) continue;
    if (Clock::now() < holds_[index].since + kShortLife) shun(span.file.id);
    holds_[index] = {};
    on_withdrawal_(span.file.serial);
  }
}

}  // namespace uroce::mem
