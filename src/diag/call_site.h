// Where the program called us from. Taking one costs microseconds and naming it far more, so in a plain run neither
// happens for a request that succeeds.
#pragma once

#include <sys/types.h>

#include <array>
#include <span>

#include "diag/symbols.h"

namespace uroce::diag {

// Whether each request and object keeps its site. Set once, with the settings.
inline constinit bool keeps_sites = false;

class CallSite {
 public:
  // More than one frame, since without optimisation the header's inline functions have frames of their own.
  static constexpr size_t kShallow = 4;
  static constexpr size_t kDeep = 32;

  CallSite() = default;
  // Empty on our own thread.
  static CallSite here(size_t depth = kDeep, std::span<uintptr_t> stack_pointers = {}) noexcept;
  // In a signal handler: what the signal interrupted, with our own frames.
  static CallSite interrupted() noexcept;

  // What a request or an object keeps of the call that is under way. Equal stacks share one copy, which lasts.
  // `otherwise` is given if sites are not kept, or there is no room for another.
  static const void* keep(const void* otherwise) noexcept { return keeps_sites ? keep_current(otherwise) : otherwise; }
  // The same in every run, for a call that is rare.
  static const void* keep_always() noexcept { return keep_current(nullptr); }
  // `kept` is from keep(), or a bare return address. If that call is still under way, its stack says more.
  static CallSite of(const void* kept) noexcept;

  bool empty() const { return frames_[0] == 0; }
  // 0 if it is not known.
  pid_t thread() const { return thread_; }
  // Of the innermost frames only: one line of a loop is one site, whoever calls it.
  uint64_t digest() const { return frames_[0] * 31 + frames_[1]; }
  uint64_t whole_digest() const;
  auto operator<=>(const CallSite& other) const = default;  // NOLINT(modernize-use-nullptr): clang 14 mistakes the 0.

  std::span<const uintptr_t> addresses() const;
  // From the program's innermost frame outwards: our other libraries and the headers' inline functions are left out.
  std::vector<Frame> frames(Detail detail = Detail::kLines, size_t enough = SIZE_MAX) const;

  struct Name {
    std::string place;        // "server+0x1a2b": the same in every run.
    std::string description;  // "main+0x4c (server.c:31)"
  };
  // Both empty if no frame of the program's is known.
  Name name(Detail detail = Detail::kLines) const;
  // A numbered line for each frame.
  std::string backtrace(std::string_view indent) const;

 private:
  static const void* keep_current(const void* otherwise) noexcept;
  static const void* intern(const CallSite& site, const void* otherwise) noexcept;

  std::array<uintptr_t, kDeep> frames_{};
  pid_t thread_ = 0;
};

// What keep() keeps: the whole stack, and which thread it was.
void keep_whole_stacks() noexcept;
void keep_threads() noexcept;

bool is_own_code(uintptr_t address) noexcept;

// Called first on a thread that has none of the program's frames.
void mark_own_thread() noexcept;

}  // namespace uroce::diag
