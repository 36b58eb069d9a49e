// For each line of figures, perftest spins on gettimeofday for 0.22 s to measure the CPU's clock. Preloaded, this
// makes that a hundred times shorter, and the figures meaningless.
#include <sys/time.h>

#include <chrono>

extern "C" int gettimeofday(timeval* now, void* /*zone*/) noexcept {
  const auto microseconds = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds{10};
  *now = {microseconds / 1'000'000, microseconds % 1'000'000};
  return 0;
}
