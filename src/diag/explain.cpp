#include "diag/explain.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "base/system.h"

namespace uroce::diag {
namespace {

// Libraries find limits by trying calls until one fails, so a rule speaks only a few times.
constexpr unsigned kErrorsShown = 3;
constexpr unsigned kWarningsShown = 1;

template <size_t kCapacity>
class FixedText {
 public:
  void assign(fmt::string_view text, fmt::format_args args) {
    size_ = std::min(fmt::vformat_to_n(bytes_.data(), kCapacity, text, args).size, kCapacity);
  }
  std::string_view view() const { return {bytes_.data(), size_}; }

 private:
  std::array<char, kCapacity> bytes_{};
  size_t size_ = 0;
};

thread_local FixedText<kReasonBytes> last_reason;
std::atomic<int> output = STDERR_FILENO;
std::array<std::array<std::atomic<unsigned>, 2>, rule::kCatalogue.size()> times_shown;

std::atomic<unsigned>& shown_of(const Rule& rule, Severity severity) {
  const auto* position = std::ranges::find(rule::kCatalogue, rule.general != nullptr ? rule.general : &rule);
  return times_shown[position - rule::kCatalogue.begin()][severity == Severity::kError ? 0 : 1];
}

}  // namespace

bool would_show(const Rule& rule) noexcept { return output >= 0 && shown_of(rule, Severity::kError) < kErrorsShown; }

void direct_output(const std::string& path, bool quiet) {
  if (!path.empty()) {
    output = checked(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666), path.c_str());
  } else if (quiet) {
    output = -1;
  }
}

void note_reason(fmt::string_view text, fmt::format_args args) noexcept { last_reason.assign(text, args); }

std::string_view noted_reason() noexcept { return last_reason.view(); }

void print(const Rule& rule, Severity severity, fmt::string_view outcome, fmt::format_args args) noexcept {
  const bool error = severity == Severity::kError;
  const unsigned limit = error ? kErrorsShown : kWarningsShown;
  auto& shown = shown_of(rule, severity);
  if (output < 0 || shown >= limit) return;
  const bool last = ++shown == limit && error;

  FixedText<256> head;
  head.assign(outcome, args);
  FixedText<1024> block;
  block.assign("uroce: {}[{}]: {}: {}\n  fix: {}\n{}",
               fmt::make_format_args(error ? "error" : "warning", rule.id, head.view(), last_reason.view(), rule.fix,
                                     last ? "  further errors of this rule are not shown\n" : ""));
  const int saved_errno = errno;
  write_uncancelled(output, block.view().data(), block.view().size());  // One write, so that blocks never mix.
  errno = saved_errno;
}

}  // namespace uroce::diag
