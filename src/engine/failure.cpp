#include "engine/failure.h"

#include "diag/explain.h"
#include "engine/opcodes.h"

namespace uroce::engine {
namespace {

using FailureState = shm::Failure::State;

// Notes the reason.
Status recorded_failure(const Process& self, const QpContext& qp) {
  shm::Failure failure{};
  const auto* sealed = self.shared().at<shm::Sealed<shm::Failure>>(qp.failure);
  if (sealed == nullptr || sealed->read(failure) != shm::Reading::kSound)
    return self.garbled("the record of a failure");
  return reject(*rule::kCatalogue.at(failure.rule), "{}", failure.reason.data());
}

}  // namespace

bool stop_receiving(SharedQp& qp) noexcept {
  for (ibv_qp_state state = qp.state; can_receive(state); state = qp.state) {
    if (qp.state.change(state, IBV_QPS_ERR)) return true;
  }
  return false;
}

bool fail_qp(const Process& process, QpRef qp) noexcept {
  const bool stopped = stop_receiving(qp.shared);
  if (stopped) process.signal(qp.id);
  return stopped;
}

void record_failure(const Process& process, QpRef qp, Status cause, bool explained) noexcept {
  auto* sealed = process.shared().at<shm::Sealed<shm::Failure>>(qp.failure);
  auto none = FailureState::kNone;
  if (cause.ok() || sealed == nullptr || !qp.shared.failure.compare_exchange_strong(none, FailureState::kWriting))
    return;
  shm::Failure failure{static_cast<uint16_t>(rule::position_of(*cause.broken)), {}};
  diag::noted_reason().copy(failure.reason.data(), failure.reason.size() - 1);
  sealed->write(failure);
  qp.shared.failure = explained ? FailureState::kExplained : FailureState::kUnexplained;
}

void explain_failure(const Process& self, const QpContext& qp, std::string_view symptom) noexcept {
  const diag::ReasonKept meanwhile;
  if (qp.state.is_garbage()) {
    qp.state.store(IBV_QPS_ERR);
    self.signal(qp.id);
    return explain(diag::Origin::nowhere(), self.garbled("a QP's state"), "{}: QP {:#x} has failed", symptom,
                   qp.qpn.raw());
  }
  auto unexplained = FailureState::kUnexplained;
  if (!qp.shared.failure.compare_exchange_strong(unexplained, FailureState::kExplained)) return;
  diag::note_subject(qp.id);
  explain(
      diag::Origin::nowhere(), recorded_failure(self, qp), "{}: QP {:#x} refused a request from its peer, and {}",
      symptom, qp.qpn.raw(),
      qp.state == IBV_QPS_ERR || !outlives_bad_requests(qp.type) ? "what is posted to it will be flushed" : "goes on");
}

std::string last_failure(const Process& self, const QpContext& qp) {
  if (qp.shared.failure < FailureState::kUnexplained) return {};
  const Status cause = recorded_failure(self, qp);
  return fmt::format("{}: {}", cause.broken->id, diag::noted_reason().substr(0, diag::noted_reason().find('\n')));
}

}  // namespace uroce::engine
