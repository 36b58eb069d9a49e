#include "inspect/fault/injector.h"

#include "diag/explain.h"
#include "diag/report_memory.h"

namespace uroce::fault {
namespace {

// SplitMix64's finaliser: the same everywhere, which std::hash is not.
constexpr uint64_t mixed(uint64_t state, uint64_t value) {
  state += value + 0x9e37'79b9'7f4a'7c15;
  state = (state ^ state >> 30) * 0xbf58'476d'1ce4'e5b9;
  state = (state ^ state >> 27) * 0x94d0'49bb'1331'11eb;
  return state ^ state >> 31;
}

// Only a message's last packet shows that it has immediate data, so packets are told apart by operation alone.
bool is_opcode(const Spec& spec, std::string_view opcode) {
  if (spec.opcode.empty()) return opcode != "RECV";
  const auto operation = [](std::string_view name) { return name.substr(0, name.find("_WITH_")); };
  return spec.opcode == opcode || spec.opcode == operation(opcode) ||
         (is_about_packets(spec.kind) && operation(spec.opcode) == opcode);
}

bool concerns(const Spec& spec, const Subject& subject) {
  return (spec.device.empty() || spec.device == subject.device) &&
         (spec.qp_order == 0 || spec.qp_order == subject.qp_order) &&
         (spec.qpn == 0 || spec.qpn == subject.qpn.raw()) && is_opcode(spec, subject.opcode);
}

std::string text_of(const Occasion& occasion) {
  const Subject& subject = occasion.subject;
  std::string text = fmt::format("{} {}", occasion.unit, occasion.position);
  if (!subject.opcode.empty() && subject.opcode != occasion.unit) text += fmt::format(" ({})", subject.opcode);
  if (subject.qp_order != 0) text += fmt::format(" of QP #{}", subject.qp_order);
  return occasion.attempt == 0 ? text : fmt::format("{}, try {}", text, occasion.attempt + 1);
}

}  // namespace

Injector& injector() {
  static auto* const only = new Injector;
  return *only;
}

void Injector::add(const std::vector<Spec>& specs, uint64_t seed, bool from_launcher) {
  const std::lock_guard lock{mutex_};
  for (size_t index = 0; index < specs.size(); ++index) {
    faults_.push_back({specs[index], mixed(seed, index), from_launcher ? index : diag::kMostFaults,
                       started_ ? Clock::now() : kNever});
    if (specs[index].kind != Kind::kCapsQuery) hooks_on = true;
    if (is_about_packets(specs[index].kind)) has_packet_faults_ = true;
  }
}

// A port that is down for a time comes up now.
void Injector::clear() {
  const std::lock_guard lock{mutex_};
  for (Armed& armed : faults_) {
    armed.cleared = true;
    if (armed.begun && armed.spec.kind == Kind::kPortDown) armed.ends_at = Clock::now();
  }
}

void Injector::start_clock() {
  const std::lock_guard lock{mutex_};
  started_ = true;
  for (Armed& armed : faults_) armed.since = Clock::now();
}

void Injector::restart() {
  std::construct_at(&mutex_);  // Another of the parent's threads may have held it.
  started_ = false;
  for (Armed& armed : faults_) armed = {armed.spec, armed.salt, armed.report_memory_index, kNever, 0, 0, armed.cleared};
}

void Injector::count_firing(Armed& armed) {
  ++armed.fired;
  if (diag::ReportMemory* report_memory = diag::report_memory()) ++report_memory->fired.at(armed.report_memory_index);
}

void Injector::note_fired(Kind kind) {
  const std::lock_guard lock{mutex_};
  for (Armed& armed : faults_) {
    if (armed.spec.kind == kind) count_firing(armed);
  }
}

bool Injector::decide(Armed& armed, const Occasion& occasion) {
  const Spec& spec = armed.spec;
  if (armed.cleared || !concerns(spec, occasion.subject)) return false;
  if (spec.after || (spec.lasting && !is_incident(spec.kind))) {
    const Duration elapsed =
        (armed.since == kNever ? Duration{} : Clock::now() - armed.since) - spec.after.value_or(Duration{});
    if (elapsed < Duration{} || (!is_incident(spec.kind) && elapsed >= spec.lasting.value_or(Duration::max())))
      return false;
  }
  if (spec.nth != 0) {
    const bool counted = (occasion.numbered || !spec.opcode.empty()) && !occasion.repeated && occasion.attempt == 0;
    return counted && ++armed.seen >= spec.nth && armed.seen - spec.nth < spec.count;
  }
  if (armed.fired >= spec.count) return false;
  if (spec.rate == 1) return true;
  const uint64_t stream = uint64_t{occasion.subject.qp_order} << 8 | static_cast<uint8_t>(occasion.unit.front());
  const uint64_t dice = mixed(mixed(mixed(armed.salt, stream), occasion.position), occasion.attempt);
  return !occasion.repeated && static_cast<double>(dice >> 11) < spec.rate * 0x1p53;
}

const Spec* Injector::hit(Kind kind, const Occasion& occasion) {
  const std::lock_guard lock{mutex_};
  const Spec* first = nullptr;
  for (Armed& armed : faults_) {
    if (armed.spec.kind != kind || !decide(armed, occasion) || first != nullptr) continue;
    count_firing(armed);
    const diag::ReasonKept meanwhile;
    diag::note(reject(rule::kFaultInjected, "it hit {}", text_of(occasion)), armed.spec.text);
    first = &armed.spec;
  }
  return first;
}

// A sweep learns here which calls there are.
const diag::CallSite::Name& Injector::name_of(const diag::CallSite& site, std::string_view function) {
  const auto [known, added] = sites_.try_emplace({function, site});
  if (!added) return known->second;
  known->second = site.name();
  diag::ReportMemory* report_memory = diag::report_memory();
  if (report_memory == nullptr || !report_memory->wants.calls || !can_fail(function)) return known->second;
  if (const uint32_t index = report_memory->calls_made++; index < report_memory->calls.size()) {
    report_memory->calls[index].name.assign(function);
    report_memory->calls[index].site.assign(known->second.place);
    report_memory->calls[index].description.assign(known->second.description);
  }
  return known->second;
}

int Injector::error_for_call(std::string_view function) {
  const std::lock_guard lock{mutex_};
  if (diag::report_memory() != nullptr && diag::report_memory()->wants.calls)
    name_of(diag::CallSite::here(diag::CallSite::kShallow), function);
  int error = 0;
  for (Armed& armed : faults_) {
    const Spec& spec = armed.spec;
    if (spec.kind != Kind::kCall || spec.name != function || (spec.nth != 0 && armed.fired >= spec.count)) continue;
    if (!spec.site.empty() && spec.site != name_of(diag::CallSite::here(diag::CallSite::kShallow), function).place)
      continue;
    const uint64_t position = spec.nth != 0 ? armed.seen + 1 : ++armed.seen;
    if (!decide(armed, {{}, "call", position}) || error != 0) continue;
    count_firing(armed);
    diag::note_reason("{} hit call {}", fmt::make_format_args(spec.text, position));
    error = spec.error;
  }
  return error;
}

bool Injector::count_request(const Occasion& occasion) {
  const std::lock_guard lock{mutex_};
  bool due = false;
  for (Armed& armed : faults_) {
    if (!is_incident(armed.spec.kind) || armed.spec.nth == 0 || !decide(armed, occasion)) continue;
    armed.trigger = occasion.subject;
    due = true;
  }
  return due;
}

// This and add() need the control lock, so the list stands still while the lock is let go.
Instant Injector::run_incidents(const std::function<bool(const Incident&)>& apply) {
  std::unique_lock lock{mutex_};
  Instant next = kNever;
  for (Armed& armed : faults_) {
    const Spec& spec = armed.spec;
    if (!is_incident(spec.kind)) continue;
    const Instant now = Clock::now();
    Instant due = armed.trigger ? now : (spec.nth != 0 ? kNever : armed.since + spec.after.value_or(Duration{}));
    if (armed.begun || armed.cleared) due = armed.ends_at;
    if (due <= now) {
      const Incident incident{&spec, armed.trigger, std::exchange(armed.begun, true)};
      due = armed.ends_at = !incident.ends && spec.lasting ? now + *spec.lasting : kNever;
      lock.unlock();
      const bool applied = apply(incident);
      lock.lock();
      if (applied && !incident.ends) count_firing(armed);
    }
    next = std::min(next, due);
  }
  return next;
}

std::string Injector::fired_packet_faults() const {
  const std::lock_guard lock{mutex_};
  std::string text;
  for (const Armed& armed : faults_) {
    if (armed.fired != 0 && is_about_packets(armed.spec.kind)) text += (text.empty() ? "" : "; ") + armed.spec.text;
  }
  return text;
}

std::vector<std::pair<std::string, uint64_t>> Injector::times_fired() const {
  const std::lock_guard lock{mutex_};
  std::vector<std::pair<std::string, uint64_t>> counts;
  for (const Armed& armed : faults_) {
    if (!armed.cleared) counts.emplace_back(armed.spec.text, armed.fired);
  }
  return counts;
}

}  // namespace uroce::fault
