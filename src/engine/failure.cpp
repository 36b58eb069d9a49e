#include "engine/failure.h"

#include "diag/explain.h"

namespace uroce::engine {

void record_failure(const Process& process, const QpContext& qp, Status cause, bool explained) noexcept {
  using enum Failure::State;
  Failure& failure = process.shared().failures[qp.qpn.index()];
  auto none = kNone;
  if (cause.ok() || !failure.state.compare_exchange_strong(none, kWriting)) return;
  failure.rule = static_cast<uint16_t>(rule::position_of(*cause.broken));
  failure.reason.assign(diag::noted_reason());
  failure.state = explained ? kExplained : kUnexplained;
}

void explain_failure(SharedMemory& shared, uint16_t index, std::string_view symptom) noexcept {
  using enum Failure::State;
  Failure& failure = shared.failures[index];
  auto unexplained = kUnexplained;
  if (!failure.state.compare_exchange_strong(unexplained, kExplained)) return;
  const diag::ReasonKept meanwhile;
  explain(diag::Origin::nowhere(), reject(*rule::kCatalogue.at(failure.rule), "{}", failure.reason.view()),
          "{}: QP {:#x} refused a request from its peer, and what is posted to it will be flushed", symptom,
          shared.qps[index].qpn.raw());
}

std::string last_failure(const SharedMemory& shared, uint16_t index) {
  const Failure& failure = shared.failures[index];
  if (failure.state < Failure::State::kUnexplained) return {};
  return fmt::format("{}: {}", rule::kCatalogue.at(failure.rule)->id, failure.reason.view());
}

}  // namespace uroce::engine
