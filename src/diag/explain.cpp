#include "diag/explain.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>

#include "base/checksum.h"
#include "base/threads.h"
#include "diag/options.h"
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

struct Subject {
  std::optional<uint8_t> device;
  QpId qp = QpId::kNone;
};

thread_local FixedText<kReasonBytes> last_reason;
constinit thread_local Subject last_subject;
constinit std::atomic<const Options*> chosen_options = nullptr;
std::atomic<int> output = STDERR_FILENO;
std::array<std::array<History, kSeverities>, rule::kCatalogue.size()> histories;

History& history_of(const Rule& rule, Severity severity) {
  return histories.at(rule::position_of(rule))[static_cast<size_t>(severity)];
}

size_t cases_shown(Severity severity) { return severity == Severity::kError ? kErrorsShown : 1; }

// Numbers are left out: a message that differs only in them is a repeat.
uint64_t digest_of(const CallSite& site, std::string_view text) {
  uint64_t digest = site.digest();
  bool in_number = false;
  for (const unsigned char c : text) {
    in_number = std::isdigit(c) != 0 || (in_number && (c == 'x' || std::isxdigit(c) != 0));
    if (!in_number) digest = digest * 131 + c;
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

// Remembers what was worked out for a rule and a stack, since a program may break one rule a million times.
class StackCache {
 public:
  template <class Compute>
  uint16_t look_up(const Rule& rule, const CallSite& site, Compute compute) {
    const uint64_t key = (Checksum{site.whole_digest()}.add(rule::position_of(rule)).wide() | kOccupied) & ~kValueBits;
    std::atomic<uint64_t>& place = places_[(key >> 32) % places_.size()];
    uint64_t found = place;
    if ((found & ~kValueBits) != key) place = found = key | (compute() & kValueBits);
    return static_cast<uint16_t>(found);
  }

 private:
  static constexpr uint64_t kValueBits = 0xffff;
  static constexpr uint64_t kOccupied = kValueBits + 1;
  std::array<std::atomic<uint64_t>, 1024> places_{};
};

// One breaking of a rule, and all that follows from it.
class Finding {
 public:
  Finding(const Rule& rule, Severity severity, Origin origin, std::string_view outcome, std::string_view reason)
      : rule_(rule), severity_(severity), origin_(origin), fix_(rule.fix) {
    constexpr std::string_view kFixMark = "\n  fix: ";
    const size_t fix_begins = std::min(reason.find(kFixMark), reason.size());
    const size_t fix_ends = std::min(reason.find('\n', fix_begins + 1), reason.size());
    has_own_fix_ = fix_begins < reason.size();
    if (has_own_fix_) fix_ = reason.substr(0, fix_ends).substr(fix_begins + kFixMark.size());
    message_.add("{}: {}{}", outcome, reason.substr(0, fix_begins), reason.substr(fix_ends));
  }

  // What must outlast a sudden end comes before what is slow.
  void make_known() {
    const Suppression* allowed = suppression();
    ReportMemory::Finding* first = add_to_report(allowed);
    if (is_tracing())
      mark(subject_.qp, fmt::format("{}[{}]", allowed != nullptr ? "allowed" : name_of(severity_), rule_.id),
           headline());
    if (first != nullptr) first->site.assign(site().name(Detail::kObjects).description);
    if (first != nullptr) first->site.assign(site().name().description);
    if (allowed != nullptr) return;
    show();
    offer_suppression();
    break_if_asked();
  }

 private:
  const CallSite& site() { return site_ ? *site_ : site_.emplace(origin_.site()); }
  std::string_view headline() const { return message_.view().substr(0, message_.view().find('\n')); }

  const Suppression* suppression() {
    if (options_ == nullptr) return nullptr;
    const std::vector<Suppression>& entries = options_->suppressions;
    const auto first = std::ranges::find_if(entries, [&](const Suppression& entry) { return entry.concerns(rule_); });
    if (first == entries.end()) return nullptr;
    if (first->frames.empty()) return &*first;
    static constinit StackCache matches;
    const size_t place = matches.look_up(rule_, site(), [&] {
      return std::find_if(first, entries.end(),
                          [&](const Suppression& entry) { return entry.concerns(rule_) && entry.matches(site()); }) -
             entries.begin();
    });
    return place < entries.size() ? &entries[place] : nullptr;
  }

  // Null unless it is the first of its kind.
  ReportMemory::Finding* add_to_report(const Suppression* allowed) {
    if (report_memory() == nullptr) return nullptr;
    ReportMemory::Finding& record = report_memory()->finding(rule_, severity_, allowed != nullptr);
    const bool is_first = record.claim(*report_memory());
    if (is_first) {
      record.message.assign(headline());
      record.fix.assign(fix_);
      if (allowed != nullptr) record.allowed_by.assign(allowed->name);
    }
    ++record.count;
    return is_first ? &record : nullptr;
  }

  std::string whereabouts(std::string_view verb, const CallSite& site) const {
    const std::string where = site.name().description;
    // Without optimisation, a bare return address leads only into verbs.h.
    if (where.empty()) return site.empty() ? "" : fmt::format("  {} a line that --backtrace would name\n", verb);
    return fmt::format("  {} {:.384}\n{}", verb, where,
                       options_ != nullptr && options_->backtrace ? site.backtrace("    ") : "");
  }

  void show() {
    History& history = history_of(rule_, severity_);
    const bool wanted = output >= 0 && has_room(history, severity_);
    const unsigned times = history.times += history.times < UINT_MAX ? 1 : 0;
    if (!wanted) return;
    const bool is_note = severity_ == Severity::kNote;
    const size_t place = is_note ? 0 : enter(history, severity_, digest_of(site(), message_.view()));
    if (place >= kErrorsShown) return;

    std::string block = fmt::format("uroce: {}[{}]: {}\n", name_of(severity_), rule_.id, message_.view());
    if (subject_.device && !name_of_device(*subject_.device).empty())
      block += fmt::format("  on device {}\n", name_of_device(*subject_.device));
    block += whereabouts(origin_.verb, site());
    if (options_ != nullptr && options_->backtrace && origin_.kept != nullptr) {
      if (const CallSite now = CallSite::here(); now != site()) block += whereabouts("found at", now);
    }
    if (!is_note || has_own_fix_) block += fmt::format("  fix: {}\n", fix_);
    if (is_note ? times == kNotesShown && output == STDERR_FILENO : place + 1 == kErrorsShown)
      block += fmt::format("  further {}s of this rule are not shown\n", name_of(severity_));
    block = printable(block);
    write_uncancelled(output, block.data(), block.size());  // One write, so that blocks never mix.
  }

  void offer_suppression() {
    if (report_memory() == nullptr || !report_memory()->wants.suppressions || severity_ == Severity::kNote) return;
    static constinit StackCache offered;
    offered.look_up(rule_, site(), [&] {
      StoredText<1016> entry;
      entry.assign(suppression_for(rule_, site()));
      return report_memory()->suppressions.add(entry);
    });
  }

  // A request may fail on any thread, and the one that posted it is the one to look at.
  void break_if_asked() {
    const auto is_ours = [&](const std::string& id) {
      return id == rule_.id || (id == "any" && severity_ != Severity::kNote);
    };
    if (options_ == nullptr || std::ranges::none_of(options_->break_on, is_ours)) return;
    const pid_t caller = site().thread();
    if (caller != 0 && caller != this_thread_id() && syscall(SYS_tgkill, getpid(), caller, SIGTRAP) == 0) return;
    sigset_t trap;
    sigset_t before;
    sigemptyset(&trap);
    sigaddset(&trap, SIGTRAP);
    pthread_sigmask(SIG_UNBLOCK, &trap, &before);
    raise(SIGTRAP);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  const Options* options_ = chosen_options;
  Subject subject_ = std::exchange(last_subject, {});
  const Rule& rule_;
  Severity severity_;
  Origin origin_;
  std::string_view fix_;
  bool has_own_fix_;
  FixedText<kReasonBytes + 256> message_;
  std::optional<CallSite> site_;
};

}  // namespace

void configure(const Options& options) {
  if (!options.log.empty()) {
    output = open_for_writing(options.log, O_APPEND).release();
    OwnDescriptors::add(output);
    OwnDescriptors::let_children_inherit(output);
  } else if (options.quiet) {
    output = -1;
  }
  if (options.needs_stacks()) keep_whole_stacks();
  if (!options.break_on.empty()) keep_threads();
  auto lasting = std::make_unique<Options>(options);
  std::ranges::copy(known_probing(), std::back_inserter(lasting->suppressions));
  chosen_options = lasting.release();
}

void note_subject(std::optional<uint8_t> device) noexcept { last_subject = {device}; }
void note_subject(QpId qp) noexcept { last_subject = {device_of(qp), qp}; }

std::string_view name_of_device(uint8_t device) noexcept {
  const Options* options = chosen_options;
  const bool is_one_of_several = options != nullptr && options->device_names.size() > std::max<size_t>(device, 1);
  return is_one_of_several ? std::string_view{options->device_names[device]} : "";
}

void note_reason(fmt::string_view text, fmt::format_args args) noexcept {
  last_reason.clear();
  last_reason.append(text, args);
}

std::string_view noted_reason() noexcept { return last_reason.view(); }

std::string for_peer(const Rule& rule, std::string_view reason) {
  const bool has_fix = reason.find("\n  fix: ") != std::string_view::npos;
  return fmt::format("[{}] {}{}{}", rule.id, reason, has_fix ? "" : "\n  fix: ", has_fix ? "" : rule.fix);
}

bool would_show(const Rule& rule) noexcept {
  const History& history = history_of(rule, Severity::kError);
  return history.times == 0 || (output >= 0 && has_room(history, Severity::kError));
}

void print(const Rule& rule, Severity severity, Origin origin, std::string_view outcome,
           std::string_view reason) noexcept {
  const int saved_errno = errno;
  try {
    Finding{rule, severity, origin, outcome, reason}.make_known();
  } catch (const std::exception&) {  // There is no memory left, which may be the very thing to explain.
    FixedText<kReasonBytes + 320> block;
    block.add("uroce: {}[{}]: {}: {}\n", name_of(severity), rule.id, outcome, reason);
    write_uncancelled(output, block.view().data(), block.view().size());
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
