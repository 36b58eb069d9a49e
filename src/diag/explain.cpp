#include "diag/explain.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "diag/report_memory.h"

namespace uroce::diag {
namespace {

// Libraries find limits by trying calls until one fails, and programs post until the queue is full. So a repeat is
// only counted, and even new cases of a rule are shown only a few times.
constexpr size_t kErrorsShown = 3;
constexpr unsigned kCasesCompared = 4096;
// In a log, all of them are.
constexpr unsigned kNotesShown = 20;

template <size_t kCapacity>
class FixedText {
 public:
  void append(fmt::string_view text, fmt::format_args args) {
    size_ += std::min(fmt::vformat_to_n(bytes_.data() + size_, kCapacity - size_, text, args).size, kCapacity - size_);
  }
  template <class... Args>
  void add(fmt::format_string<Args...> text, Args&&... args) {
    append(text_of_format(text), fmt::make_format_args(args...));
  }
  void clear() { size_ = 0; }
  std::string_view view() const { return {bytes_.data(), size_}; }

 private:
  std::array<char, kCapacity> bytes_{};
  size_t size_ = 0;
};

struct History {
  std::atomic<unsigned> times;
  std::array<std::atomic<uint64_t>, kErrorsShown> shown;  // Digests.
};

thread_local FixedText<kReasonBytes> last_reason;
std::atomic<int> output = STDERR_FILENO;
std::array<std::array<History, kSeverities>, rule::kCatalogue.size()> histories;

History& history_of(const Rule& rule, Severity severity) {
  return histories.at(rule::position_of(rule))[static_cast<size_t>(severity)];
}

size_t cases_shown(Severity severity) { return severity == Severity::kError ? kErrorsShown : 1; }

// Numbers are left out: a message that differs only in them is a repeat.
uint64_t digest_of(const CallSite& site, std::initializer_list<std::string_view> texts) {
  uint64_t digest = site.digest();
  for (const std::string_view text : texts) {
    bool in_number = false;
    for (const unsigned char c : text) {
      in_number = std::isdigit(c) != 0 || (in_number && (c == 'x' || std::isxdigit(c) != 0));
      if (!in_number) digest = digest * 131 + c;
    }
  }
  return digest | 1;
}

// Its place among those shown; past them for a repeat, or one too many.
size_t enter(History& history, Severity severity, uint64_t digest) {
  for (size_t place = 0; place < cases_shown(severity); ++place) {
    uint64_t found = 0;
    if (history.shown.at(place).compare_exchange_strong(found, digest)) return place;
    if (found == digest) break;
  }
  return kErrorsShown;
}

bool has_room(const History& history, Severity severity) {
  if (severity == Severity::kNote) return history.times < kNotesShown || output != STDERR_FILENO;
  return history.shown.at(cases_shown(severity) - 1) == 0 && history.times < kCasesCompared;
}

std::string describe(const CallSite& site) noexcept {
  try {
    return site.name().description;
  } catch (const std::exception&) {
    return {};
  }
}

}  // namespace

void direct_output(const std::string& path, bool quiet) {
  if (!path.empty()) {
    output = open_for_writing(path, O_APPEND).release();
    OwnDescriptors::add(output);
    OwnDescriptors::let_children_inherit(output);
  } else if (quiet) {
    output = -1;
  }
}

void note_reason(fmt::string_view text, fmt::format_args args) noexcept {
  last_reason.clear();
  last_reason.append(text, args);
}

std::string_view noted_reason() noexcept { return last_reason.view(); }

bool would_show(const Rule& rule) noexcept {
  const History& history = history_of(rule, Severity::kError);
  return history.times == 0 || (output >= 0 && has_room(history, Severity::kError));
}

void print(const Rule& rule, Severity severity, Origin origin, std::string_view outcome,
           std::string_view reason) noexcept {
  const int saved_errno = errno;
  History& history = history_of(rule, severity);
  ReportMemory::Finding* first = report_memory() != nullptr ? report_memory()->count(rule, severity) : nullptr;
  const bool wanted = output >= 0 && has_room(history, severity);
  const unsigned times = history.times += history.times < UINT_MAX ? 1 : 0;
  if (!wanted && first == nullptr) return;

  const CallSite site = origin.site();
  const size_t place = severity == Severity::kNote ? 0 : enter(history, severity, digest_of(site, {outcome, reason}));
  const bool shown = wanted && place < kErrorsShown;
  const std::string where = shown || first != nullptr ? describe(site) : std::string{};
  FixedText<kReasonBytes + 512> message;
  message.add("{}: {}", outcome, reason);
  if (first != nullptr) {
    first->message.assign(message.view().substr(0, message.view().find('\n')));
    first->site.assign(where);
  }
  if (shown) {
    FixedText<2048> block;
    block.add("uroce: {}[{}]: {}\n", name_of(severity), rule.id, message.view());
    if (!where.empty()) block.add("  {} {:.384}\n", origin.verb, where);
    if (severity != Severity::kNote) block.add("  fix: {}\n", rule.fix);
    if (severity == Severity::kNote ? times == kNotesShown && output == STDERR_FILENO : place + 1 == kErrorsShown)
      block.add("  further {}s of this rule are not shown\n", name_of(severity));
    write_uncancelled(output, block.view().data(), block.view().size());  // One write, so that blocks never mix.
  }
  errno = saved_errno;
}

void print_noted(const Rule& rule, Severity severity, Origin origin, fmt::string_view outcome,
                 fmt::format_args args) noexcept {
  FixedText<256> head;
  head.append(outcome, args);
  print(rule, severity, origin, head.view(), last_reason.view());
}

void warn_of_idle_fault(std::string_view fault) noexcept {
  // Each of them matters, so they are not treated as repeats.
  History& history = history_of(rule::kFaultUnfired, Severity::kWarning);
  history.shown.front() = history.times = 0;
  print(rule::kFaultUnfired, Severity::kWarning, Origin::nowhere(), fault, "this fault never fired");
}

}  // namespace uroce::diag
