// A check notes its reason where it fails. The layer that knows what the program will see prints it.
#pragma once

#include <fmt/core.h>

#include <string>

#include "base/status.h"
#include "base/system.h"
#include "diag/rules.h"

namespace uroce {
namespace diag {

inline constexpr size_t kReasonBytes = 512;

void note_reason(fmt::string_view text, fmt::format_args args) noexcept;
std::string_view noted_reason() noexcept;
void print(const Rule& rule, Severity severity, fmt::string_view outcome, fmt::format_args args) noexcept;

// False once a rule has been explained often enough, for a reason that is costly to work out.
bool would_show(const Rule& rule) noexcept;

// Keeps this thread's reason across work that may note others.
class ReasonKept : Immovable {
 public:
  ReasonKept() noexcept : size_(noted_reason().copy(text_.data(), text_.size())) {}
  ~ReasonKept() { note_reason("{}", fmt::make_format_args(std::string_view{text_.data(), size_})); }

 private:
  std::array<char, kReasonBytes> text_;
  size_t size_;
};

// An empty path means standard error.
void direct_output(const std::string& path, bool quiet);

}  // namespace diag

template <class... Args>  // Arguments by value, so the caller spills nothing to the stack.
[[gnu::cold, gnu::noinline]] Status reject(const Rule& rule, fmt::format_string<Args...> reason,
                                           Args... args) noexcept {
  diag::note_reason(reason, fmt::make_format_args(args...));
  return {&rule};
}

template <class... Args>
[[noreturn, gnu::cold]] void refuse(const Rule& rule, fmt::format_string<Args...> reason, Args... args) {
  diag::note_reason(reason, fmt::make_format_args(args...));
  throw Refusal{rule};
}

// Prints `outcome`, then the reason that this thread last noted.
template <class... Args>
[[gnu::cold, gnu::noinline]] void explain(Status status, fmt::format_string<Args...> outcome, Args... args) noexcept {
  diag::print(*status.broken, status.broken->severity, outcome, fmt::make_format_args(args...));
}

// The same, for an outcome that the program is never told of.
template <class... Args>
[[gnu::cold, gnu::noinline]] void warn(Status status, fmt::format_string<Args...> outcome, Args... args) noexcept {
  diag::print(*status.broken, Severity::kWarning, outcome, fmt::make_format_args(args...));
}

}  // namespace uroce
