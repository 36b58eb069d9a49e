// Failing a QP. Any process may, and it leaves the reason in shared memory, so that both ends can be told.
#pragma once

#include "engine/qp_context.h"

namespace uroce::engine {

// Either a QpContext or a QpView.
struct QpRef {
  QpRef(const QpContext& qp)
      : id(qp.id), shared(qp.shared), failure(qp.failure) {}  // NOLINT(google-explicit-constructor)
  QpRef(const QpView& qp)
      : id(qp.id), shared(*qp.shared), failure(qp.failure) {}  // NOLINT(google-explicit-constructor)
  QpId id;
  SharedQp& shared;
  Offset failure;
};

// Moves it to ERR. False if it had stopped receiving already.
bool stop_receiving(SharedQp& qp) noexcept;
// The same, and has the owner flush its queues.
bool fail_qp(const Process& process, QpRef qp) noexcept;

// Takes the reason that this thread last noted. Only the first since the QP's reset is kept.
[[gnu::cold, gnu::noinline]] void record_failure(const Process& process, QpRef qp, Status cause,
                                                 bool explained) noexcept;
// By the owner, when the program is about to learn of it. Says nothing a second time.
[[gnu::cold, gnu::noinline]] void explain_failure(const Process& self, const QpContext& qp,
                                                  std::string_view symptom) noexcept;
// "rule: reason", or empty.
std::string last_failure(const Process& self, const QpContext& qp);

}  // namespace uroce::engine
