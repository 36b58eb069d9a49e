#include "verbs/mlx5.h"

#include <strings.h>
#include <sys/mman.h>

#include "diag/explain.h"

namespace uroce::verbs {

uint16_t cqe_bytes(const Profile& profile, std::optional<uint16_t> asked) {
  const char* text = profile.serves_libmlx5() ? std::getenv("MLX5_CQE_SIZE") : nullptr;
  const long bytes = asked ? *asked : (text != nullptr ? std::strtol(text, nullptr, 10) : kCqeBytes);
  if (bytes == kCqeBytes || bytes == 2 * kCqeBytes) return bytes;
  refuse(rule::kBadArgument, "{} is {}\n  fix: make it 64 or 128", asked ? "cqe_size" : "MLX5_CQE_SIZE", bytes);
}

void check_ring_memory(const Profile& profile, const char* variable) {
  constexpr size_t kHugePageBytes = 2 << 20;
  const char* kind = profile.serves_libmlx5() ? std::getenv(variable) : nullptr;
  if (kind == nullptr || strcasecmp(kind, "HUGE") != 0) return;
  void* page = mmap(nullptr, kHugePageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
  if (page == MAP_FAILED)
    refuse(rule::kObjectLimit,
           "{} is HUGE, and the host has no huge page free\n  fix: raise vm.nr_hugepages, or make it PREFER_HUGE",
           variable);
  munmap(page, kHugePageBytes);
}

}  // namespace uroce::verbs
