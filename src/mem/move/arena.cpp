#include "mem/move/arena.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

#include "mem/move/write_guard.h"

namespace uroce::mem {
namespace {

// Moving a step at a time keeps the resident size from doubling.
constexpr uint64_t kStepPages = 1024;
constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;

bool is_zero(const std::byte* page) {
  return page[0] == std::byte{} && std::memcmp(page, page + 1, page_size() - 1) == 0;
}

bool map_private(Range range, int protection) {
  return mmap(pointer_to(range.begin), range.size(), protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
         MAP_FAILED;
}

// Raw, because a sanitizer's wrapper would object to the red zones in whole pages.
bool transfer(long call, int file, Range range, uint64_t offset) {
  while (!range.empty()) {
    const long done = syscall(call, file, range.begin, range.size(), offset);
    if (done <= 0) return false;
    range.begin += done;
    offset += done;
  }
  return true;
}

}  // namespace

Arena::Arena()
    : file_(make_sparse_file("uroce-pages", kLayers * kLayerBytes)),
      reopened_(checked(open(("/proc/thread-self/fd/" + std::to_string(file_.get())).c_str(), O_RDWR | O_CLOEXEC),
                        "/proc/self/fd")),
      page_table_(checked(open("/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC), "/proc/self/pagemap")) {
  struct stat status {};
  checked(fstat(file_.get(), &status), "fstat");
  id_ = {status.st_dev, status.st_ino};
}

uint64_t Arena::move_in(Span span, Writers writers) {
  lowest_ = std::min(lowest_.load(), span.range.begin);
  highest_ = std::max(highest_.load(), span.range.end);
  // The range may hold our own heap objects: from here on, write only to the stack.
  const SignalsBlocked no_handlers;
  uint64_t done = span.range.begin;
  while (done < span.range.end) {
    const Range step = span.range.within({done, done + kStepPages * page_size()});
    std::optional<WriteGuard> guard;
    if (writers == Writers::kOtherThreads && !guard.emplace(step).holds()) break;
    if (!store(step, span.layer_base) || !map(step, span.layer_base, done == span.range.begin)) {
      erase(span.layer_base + step.begin, step.size());
      break;
    }
    done = step.end;
  }
  return done;
}

// Holes stay holes.
bool Arena::store(Range pages, uint64_t layer_base) const {
  // Past the limit, writing would kill the program with SIGXFSZ.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < layer_base + pages.end) return false;
  const size_t page = page_size();
  const size_t count = pages.size() / page;
  std::array<uint64_t, kStepPages> entries;
  const Range into{address_of(entries.data()), address_of(entries.data() + count)};
  if (!transfer(SYS_pread64, page_table_.get(), into, pages.begin / page * sizeof(uint64_t))) return false;
  const auto has_data = [&](size_t i) {
    return (entries[i] & kPresentOrSwapped) != 0 && !is_zero(pointer_to(pages.begin + i * page));
  };
  for (size_t first = 0; first < count; ++first) {
    size_t end = first;
    while (end < count && has_data(end)) ++end;
    const Range run{pages.begin + first * page, pages.begin + end * page};
    if (!transfer(SYS_pwrite64, file_.get(), run, layer_base + run.begin)) return false;
    first = end;
  }
  return true;
}

// glibc's realloc calls mremap past any interposer, and would carry our pages off. It fails on a range of two
// areas, and glibc then copies. Areas of different open files never merge, so the first page uses its own.
bool Arena::map(Range pages, uint64_t layer_base, bool first) const {
  const auto map_from = [&](const Fd& file, uint64_t size) {
    return mmap(pointer_to(pages.begin), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(),
                static_cast<off_t>(layer_base + pages.begin)) != MAP_FAILED;
  };
  if (!map_from(file_, pages.size())) return false;
  if (first) map_from(reopened_, page_size());  // The pages are in place whether or not this works.
  return true;
}

bool Arena::copy_out(const Area& area) const noexcept {
  const int file = file_.get();  // Between the two steps below, the area reads as zeros.
  const SignalsBlocked no_handlers;
  if (!map_private(area.range, PROT_READ | PROT_WRITE)) return false;
  const uint64_t shift = area.range.begin - area.file_offset;
  const uint64_t page = page_size();
  const auto data_from = [&](uint64_t address) {
    const off_t found = lseek(file, static_cast<off_t>(address - shift), SEEK_DATA);
    return found < 0 ? area.range.end : found + shift;
  };
  // SEEK_HOLE would walk all the data that follows, however little of it is wanted.
  for (uint64_t begin = data_from(area.range.begin); begin < area.range.end;) {
    uint64_t end = begin + page;
    while (end < area.range.end && data_from(end) == end) end += page;
    if (!transfer(SYS_pread64, file, {begin, end}, begin - shift)) {
      // With neither copy in place the program would go on with zeros for its data.
      if (mmap(pointer_to(area.range.begin), area.range.size(), area.protection, MAP_SHARED | MAP_FIXED, file,
               static_cast<off_t>(area.file_offset)) == MAP_FAILED)
        std::abort();
      return false;
    }
    begin = data_from(end);
  }
  mprotect(pointer_to(area.range.begin), area.range.size(), area.protection);
  return true;
}

bool Arena::move_out(const Area& area) const noexcept {
  const uint64_t step = kStepPages * page_size();
  for (uint64_t begin = area.range.begin; begin < area.range.end; begin += step) {
    const Area part = area.within({begin, begin + step});
    if (!copy_out(part)) return false;
    erase(part.file_offset, part.range.size());
  }
  return true;
}

void Arena::erase(uint64_t offset, uint64_t size) const noexcept {
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(size));
}

void Arena::detach(Range range) const noexcept {
  range = range.within({lowest_, highest_});
  if (range.empty()) return;
  AreaReader{}.for_each(range, [&](const Area& area) {
    if (holds(area)) map_private(area.range, area.protection);
  });
}

}  // namespace uroce::mem
