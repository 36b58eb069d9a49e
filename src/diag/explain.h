// A check notes its reason where it fails. The layer that knows what the program will see prints it.
// A reason may have further lines. One that begins "  fix: " takes the place of the rule's usual fix.
#pragma once

#include <fmt/format.h>

#include <array>
#include <optional>
#include <string>

#include "base/ids.h"
#include "base/status.h"
#include "base/system.h"
#include "diag/call_site.h"
#include "diag/rules.h"

namespace uroce {
namespace diag {

inline constexpr size_t kReasonBytes = 768;

// {fmt} 9 has only the conversion, which 12 deprecates.
template <class Format>
fmt::string_view text_of_format(const Format& format) {
  if constexpr (requires { format.get(); }) {
    return format.get();
  } else {
    return format;
  }
}

// Which of the program's lines an explanation points to. By default, the call that is under way.
struct Origin {
  std::string_view verb = "at";
  const void* kept = nullptr;  // For CallSite::of.

  static Origin posted_from(const void* kept) { return {"posted at", kept}; }
  static Origin created_at(const void* kept) { return {"created at", kept}; }
  // For what a call happens to come across, and did not cause.
  static Origin nowhere() { return {""}; }

  CallSite site() const {
    if (kept != nullptr) return CallSite::of(kept);
    return verb == "at" ? CallSite::here() : CallSite{};
  }
};

// What this thread's next explanation is about: it names the device if there are several, and a trace shows it on the
// QP's track.
void note_subject(std::optional<uint8_t> device) noexcept;
void note_subject(QpId qp) noexcept;
// Empty unless there are several.
std::string_view name_of_device(uint8_t device) noexcept;

[[gnu::noinline]] void note_reason(fmt::string_view text, fmt::format_args args) noexcept;
[[gnu::noinline]] std::string_view noted_reason() noexcept;
// For another host to quote: with the rule's id, and a fix.
std::string for_peer(const Rule& rule, std::string_view reason);

// Counts it, and prints it unless it is a repeat. Leaves errno alone.
void print(const Rule& rule, Severity severity, Origin origin, std::string_view outcome,
           std::string_view reason) noexcept;
void print_noted(const Rule& rule, Severity severity, Origin origin, fmt::string_view outcome,
                 fmt::format_args args) noexcept;

inline void note(Status status, std::string_view subject) noexcept {
  print(*status.broken, Severity::kNote, Origin::nowhere(), subject, noted_reason());
}
void warn_of_idle_fault(std::string_view fault) noexcept;

// False once a rule has been explained often enough, for a reason that is costly to work out.
bool would_show(const Rule& rule) noexcept;

// Keeps this thread's reason across work that may note others.
class ReasonKept : Immovable {
 public:
  ReasonKept() noexcept : size_(noted_reason().copy(text_.data(), text_.size())) {}
  ~ReasonKept() {
    const std::string_view kept = text();
    note_reason("{}", fmt::make_format_args(kept));
  }
  std::string_view text() const { return {text_.data(), size_}; }

 private:
  std::array<char, kReasonBytes> text_;
  size_t size_;
};

}  // namespace diag

template <class... Args>  // Arguments by value, so the caller spills nothing to the stack.
[[gnu::cold, gnu::noinline]] Status reject(const Rule& rule, fmt::format_string<Args...> reason,
                                           Args... args) noexcept {
  diag::note_reason(diag::text_of_format(reason), fmt::make_format_args(args...));
  return {&rule};
}

template <class... Args>
[[noreturn, gnu::cold]] void refuse(const Rule& rule, fmt::format_string<Args...> reason, Args... args) {
  diag::note_reason(diag::text_of_format(reason), fmt::make_format_args(args...));
  throw Refusal{rule};
}

// Prints `outcome`, then the reason that this thread last noted.
template <class... Args>
[[gnu::cold, gnu::noinline]] void explain(diag::Origin origin, Status status, fmt::format_string<Args...> outcome,
                                          Args... args) noexcept {
  diag::print_noted(*status.broken, status.broken->severity, origin, diag::text_of_format(outcome),
                    fmt::make_format_args(args...));
}

template <class... Args>
void explain(Status status, fmt::format_string<Args...> outcome, Args... args) noexcept {
  explain<Args...>(diag::Origin{}, status, outcome, args...);
}

// The same, for an outcome that the program is never told of.
template <class... Args>
[[gnu::cold, gnu::noinline]] void warn(diag::Origin origin, Status status, fmt::format_string<Args...> outcome,
                                       Args... args) noexcept {
  diag::print_noted(*status.broken, std::max(status.broken->severity, Severity::kWarning), origin,
                    diag::text_of_format(outcome), fmt::make_format_args(args...));
}

template <class... Args>
void warn(Status status, fmt::format_string<Args...> outcome, Args... args) noexcept {
  warn<Args...>(diag::Origin{}, status, outcome, args...);
}

}  // namespace uroce
