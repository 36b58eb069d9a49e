// What libmlx5 takes from the environment, also for ordinary verbs.
#pragma once

#include "profile/profile.h"

namespace uroce::verbs {

inline constexpr uint16_t kCqeBytes = 64;

// These refuse only under a profile that serves libmlx5.
// `asked` is from mlx5dv_create_cq.
uint16_t cqe_bytes(const Profile& profile, std::optional<uint16_t> asked);
// That variable may insist on huge pages for a queue.
void check_ring_memory(const Profile& profile, const char* variable);

}  // namespace uroce::verbs
