// What must happen as a process ends, by exit or by _exit.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "base/system.h"

#ifdef UROCE_VALGRIND
#include <valgrind/memcheck.h>
#endif

extern "C" void uroce_before_exit() noexcept;

namespace {

#ifdef UROCE_VALGRIND
void hide_holes(uint64_t begin, uint64_t end) {
  std::array<unsigned char, 1024> resident{};
  const uint64_t step = resident.size() * uroce::page_size();
  for (; end - begin >= step; begin += step) {
    if (mincore(uroce::pointer_to(begin), step, resident.data()) == 0 &&
        std::ranges::none_of(resident, [](unsigned char page) { return (page & 1) != 0; }))
      VALGRIND_MAKE_MEM_NOACCESS(begin, step);
  }
}

// Its search for leaks would read, and so make resident, gigabytes of our mappings that nobody has used.
[[gnu::destructor]] void prepare_valgrind_for_exit() {
  constexpr uint64_t kSmallest = uint64_t{1} << 30;
  FILE* maps = RUNNING_ON_VALGRIND == 0 ? nullptr : std::fopen("/proc/self/maps", "re");
  if (maps == nullptr) return;
  for (std::array<char, 256> line{}; std::fgets(line.data(), line.size(), maps) != nullptr;) {
    uint64_t begin = 0;
    uint64_t end = 0;
    if (std::strstr(line.data(), "/memfd:uroce-") != nullptr &&
        std::sscanf(line.data(), "%" SCNx64 "-%" SCNx64, &begin, &end) == 2 && end - begin >= kSmallest)
      hide_holes(begin, end);
  }
  std::fclose(maps);
}
#else
void prepare_valgrind_for_exit() {}
#endif

}  // namespace

// _exit runs no exit handlers, and servers that fork call it straight after their last receive.
extern "C" [[gnu::visibility("default")]] void _exit(int status) {
  uroce_before_exit();
  prepare_valgrind_for_exit();
  for (;;) syscall(SYS_exit_group, status);
}
