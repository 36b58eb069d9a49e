#include "engine/transport.h"

#include "engine/failure.h"
#include "engine/responder.h"

namespace uroce::engine {

std::optional<LocalOperation::Result> LocalOperation::attempt(Engine& engine, const QpContext& qp,
                                                              const SendWqe& entry) {
  if (entry.opcode == kWrDecided) return Result{static_cast<ibv_wc_status>(entry.status), {}};
  const auto result_of = [](Status status) {
    return Result{status.ok() ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR, status};
  };
  const bool binding = entry.info().operation == Operation::kBind;
  if (!revoked_) {
    const Status status = binding ? engine.keys().begin_bind(entry.binding, qp)
                                  : invalidate_window(engine.shared(), entry.immediate, qp.pd, qp.qpn);
    if (!status.ok()) return result_of(status);
    revoked_ = engine.initiators().snapshot();
  }
  if (!revoked_->all_left()) return std::nullopt;
  revoked_.reset();
  return result_of(binding ? engine.keys().finish_bind(entry.binding, qp) : Status{});
}

void fail_send(const Process& self, QpContext& qp, const SendWqe& entry, ibv_wc_status status, Status cause) noexcept {
  record_failure(self, qp, cause, true);
  if (!cause.ok()) {
    const diag::ReasonKept reason;
    explain(diag::Origin::posted_from(entry.posted_from),
            reject(*cause.broken,
                   "{}\n  this is the QP's first error; the WR_FLUSH_ERR completions after it are only its echo",
                   reason.text()),
            "{} {} on QP {:#x} completed with {}", entry.info().name, entry.wr_id, qp.qpn.raw(), name_of(status));
  }
  if ((type_bit(qp.type) & kReliableTypes) != 0) {
    fail_qp(self, qp);
    return;
  }
  // An unreliable QP goes on receiving.
  for (ibv_qp_state state = qp.state; can_receive(state) && !qp.state.compare_exchange_weak(state, IBV_QPS_SQE);) {
  }
}

void warn_of_endless_wait(const QpContext& qp, const SendWqe& entry) noexcept {
  warn(diag::Origin::posted_from(entry.posted_from),
       reject(rule::kRnrForever, "QP {:#x} has had no receive posted for {} s, and rnr_retry is 7", qp.attr.dest_qp_num,
              kLongWait.count()),
       "{} {} on QP {:#x} is waiting", entry.info().name, entry.wr_id, qp.qpn.raw());
}

void report_if_drained(const Process& self, QpContext& qp) noexcept {
  if (qp.state == IBV_QPS_SQD && qp.attr.en_sqd_async_notify != 0) self.raise_event(qp, IBV_EVENT_SQ_DRAINED);
}

}  // namespace uroce::engine
