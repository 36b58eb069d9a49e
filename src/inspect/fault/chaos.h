// --chaos: takes the freedoms that the specification gives a NIC. docs/races.md says which clause allows each.
#pragma once

#include <fmt/format.h>

#include "base/checksum.h"
#include "diag/explain.h"
#include "diag/freedoms.h"

namespace uroce::chaos {

using diag::Freedom;

struct Options {
  bool is_on = false;
  uint64_t seed = 0;
  bool last_word_placed_last = false;
};
// Set once, with the settings.
inline constinit Options options;
inline bool is_on() { return options.is_on; }

void note_formatted(Freedom freedom, QpId qp, fmt::string_view what, fmt::format_args args) noexcept;
// Notes that a freedom was taken, and how.
template <class... Args>
void note(Freedom freedom, QpId qp, fmt::format_string<Args...> what, Args... args) noexcept {
  note_formatted(freedom, qp, diag::text_of_format(what), fmt::make_format_args(args...));
}

// One chance to take a freedom. What it draws follows from the seed and from its arguments, never from the clock.
class Choice {
 public:
  // `subject` tells one object of a process from another, and `position` counts that object's chances.
  Choice(Freedom freedom, uint64_t subject, uint64_t position)
      : freedom_(freedom),
        state_(Checksum{options.seed}.add(static_cast<uint64_t>(freedom)).add(subject).add(position).wide()) {}

  uint64_t below(uint64_t limit);
  bool one_in(uint64_t count) { return below(count) == 0; }
  // Mostly up to `usual`, and now and then many times that.
  std::chrono::microseconds delay(std::chrono::microseconds usual);

  template <class... Args>
  void take(QpId qp, fmt::format_string<Args...> what, Args... args) const noexcept {
    note<Args...>(freedom_, qp, what, args...);
  }

 private:
  Freedom freedom_;
  uint64_t state_;
};

// Long enough for another thread to look, even one that needs this core. It is no cancellation point.
void pause(Duration time = std::chrono::microseconds{20}) noexcept;

}  // namespace uroce::chaos
