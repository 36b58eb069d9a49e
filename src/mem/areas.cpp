#include "mem/areas.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <string_view>

#include "mem/copy.h"

namespace uroce::mem {
namespace {

// PROCMAP_QUERY, which older kernel headers lack.
struct MapQuery {
  uint64_t size, flags, address;
  uint64_t begin, end, area_flags, page_size, file_offset, inode;
  uint32_t major, minor, name_size, build_id_size;
  uint64_t name, build_id;
};
constexpr unsigned long kMapQuery = _IOWR('f', 17, MapQuery);
constexpr uint64_t kReadable = 1, kWritable = 2, kExecutable = 4, kShared = 8, kCoveringOrNext = 0x10;

int protection_of(bool read, bool write, bool execute) {
  return (read ? PROT_READ : 0) | (write ? PROT_WRITE : 0) | (execute ? PROT_EXEC : 0);
}

bool is_special(std::string_view name) {
  return name.starts_with('[') && name != "[heap]" && !name.starts_with("[anon");
}

// The kernel numbers these apart from memfds, on the same device.
bool is_sysv_segment(std::string_view name) { return name.starts_with("/SYSV"); }

constinit std::atomic<bool> kernel_lacks_query = false;

// Reading the text up to an address takes time for each area below it. A few pages are quicker asked after singly,
// and if they are private and allow the access, no more need be known of them.
std::optional<Area> as_private_pages(Range range, bool writable) {
  constexpr size_t kMostPages = 64;
  constexpr uint64_t kFileOrShared = uint64_t{1} << 61;
  const uint64_t first = range.begin / page_size();
  const uint64_t count = round_up(range.end, page_size()) / page_size() - first;
  if (count > kMostPages || !fault_in(range, writable)) return std::nullopt;
  std::array<uint64_t, kMostPages> entries{};
  const Fd page_table = open_uncancelled("/proc/thread-self/pagemap", O_RDONLY);
  const auto bytes = static_cast<ssize_t>(count * sizeof(uint64_t));
  if (pread(page_table.get(), entries.data(), bytes, static_cast<off_t>(first * sizeof(uint64_t))) != bytes ||
      std::ranges::any_of(entries, [](uint64_t entry) { return (entry & kFileOrShared) != 0; }))
    return std::nullopt;
  return Area{.range = range, .protection = protection_of(true, writable, false), .special = true};
}

}  // namespace

AreaReader::AreaReader(Method method) noexcept
    : maps_(open_uncancelled("/proc/thread-self/maps", O_RDONLY)), method_(method) {}

std::optional<Area> AreaReader::at_or_after(uint64_t address) noexcept {
  if (method_ == Method::kQuery) {
    const auto area = query(address);
    if (area || errno == ENOENT) return area;
    if (errno == ENOTTY) kernel_lacks_query = true;
    method_ = Method::kText;
  }
  while (!last_line_ || last_line_->range.end <= address) {
    last_line_ = read_line();
    if (!last_line_) break;
  }
  return last_line_;
}

std::optional<Area> AreaReader::query(uint64_t address) noexcept {
  MapQuery query{};
  query.size = sizeof query;
  query.flags = kCoveringOrNext;
  query.address = address;
  if (ioctl(maps_.get(), kMapQuery, &query) != 0) return std::nullopt;
  std::array<char, 128> name{};
  if (query.inode == 0 || (query.area_flags & kShared) != 0) {
    MapQuery named = query;
    named.name = address_of(name.data());
    named.name_size = name.size();
    ioctl(maps_.get(), kMapQuery, &named);  // A name that is too long is none of those that we look for.
  }
  const auto has = [&](uint64_t flag) { return (query.area_flags & flag) != 0; };
  return Area{{query.begin, query.end},
              protection_of(has(kReadable), has(kWritable), has(kExecutable)),
              has(kShared),
              is_special(name.data()),
              {makedev(query.major, query.minor), is_sysv_segment(name.data()) ? 0 : query.inode},
              query.file_offset};
}

std::optional<Area> AreaReader::read_line() noexcept {
  std::array<char, 160> line{};  // Enough for all but the end of a file's name.
  for (size_t size = 0;;) {
    if (text_begin_ == text_end_) {
      const long got = syscall(SYS_read, maps_.get(), text_.data(), text_.size());
      if (got <= 0) return std::nullopt;
      text_begin_ = 0;
      text_end_ = static_cast<size_t>(got);
    }
    const char c = text_[text_begin_++];
    if (c == '\n') break;
    if (size + 1 < line.size()) line[size++] = c;
  }
  Area area{};
  std::array<char, 5> mode{};
  unsigned major = 0;
  unsigned minor = 0;
  int name_at = 0;
  if (std::sscanf(line.data(), "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %x:%x %lu %n", &area.range.begin,
                  &area.range.end, mode.data(), &area.file_offset, &major, &minor, &area.file.inode, &name_at) < 7) {
    return std::nullopt;
  }
  area.protection = protection_of(mode[0] == 'r', mode[1] == 'w', mode[2] == 'x');
  area.shared = mode[3] == 's';
  area.special = is_special(line.data() + name_at);
  if (is_sysv_segment(line.data() + name_at)) area.file.inode = 0;
  area.file.device = makedev(major, minor);
  return area;
}

Areas areas_to_pin(Range range, bool writable) {
  const auto area = kernel_lacks_query ? as_private_pages(range, writable) : std::nullopt;
  return area ? Areas{*area} : areas_touching(range);
}

Areas areas_touching(Range range) {
  AreaReader reader;
  if (!reader.readable()) checked(-1, "/proc/self/maps");
  Areas areas;
  while (!range.empty()) {
    const auto area = reader.at_or_after(range.begin);
    if (!area || area->range.begin >= range.end) break;
    range.begin = areas.emplace_back(*area).range.end;
  }
  return areas;
}

}  // namespace uroce::mem
