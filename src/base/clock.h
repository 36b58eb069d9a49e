#pragma once

#include <chrono>

namespace uroce {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = Clock::duration;
inline constexpr Instant kNever = Instant::max();

}  // namespace uroce
