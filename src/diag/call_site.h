// Where the program called us from. Taking one costs microseconds and naming it far more, so neither happens for a
// request that succeeds.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace uroce::diag {

class CallSite {
 public:
  CallSite() = default;
  // Empty on our own thread.
  static CallSite here() noexcept;
  // Of a request that was posted from this return address. If that call is still under way, its stack says more.
  static CallSite posted_from(const void* return_address) noexcept;

  bool empty() const { return frames_[0] == 0; }
  uint64_t digest() const;
  bool operator<(const CallSite& other) const { return frames_ < other.frames_; }

  struct Name {
    std::string place;        // "server+0x1a2b": the same in every run.
    std::string description;  // "main+0x4c (server.c:31)"
  };
  // Both empty for an empty site.
  Name name() const;

 private:
  // More than one, since without optimisation the header's inline functions have frames of their own.
  std::array<uintptr_t, 4> frames_{};
};

// Called first on a thread that has none of the program's frames.
void mark_own_thread() noexcept;

}  // namespace uroce::diag
