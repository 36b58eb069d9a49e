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
  if (!grace_) {
    const Status status = binding ? engine.keys().begin_bind(entry.binding, qp)
                                  : invalidate_window(engine.self(), entry.immediate, qp.pd, qp.id);
    if (!status.ok()) return result_of(status);
    grace_ = engine.begin_grace(Scope::of_key(binding ? entry.binding.window : entry.immediate));
  }
  if (!grace_->has_ended(entry.info().name)) return std::nullopt;
  grace_.reset();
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
  for (ibv_qp_state state = qp.state; can_receive(state) && !qp.state.change(state, IBV_QPS_SQE); state = qp.state) {
  }
}

void warn_of_endless_wait(const QpContext& qp, const SendWqe& entry) noexcept {
  warn(diag::Origin::posted_from(entry.posted_from),
       reject(rule::kRnrForever, "QP {:#x} has had no receive posted for {} s, and rnr_retry is 7", qp.attr.dest_qp_num,
              kLongWait.count()),
       "{} {} on QP {:#x} is waiting", entry.info().name, entry.wr_id, qp.qpn.raw());
}

Status out_of_rnr_retries(const QpContext& qp) noexcept {
  return reject(rule::kNoReceive, "QP {:#x} had no receive posted, and rnr_retry is {}", qp.attr.dest_qp_num,
                qp.attr.rnr_retry);
}

void report_if_drained(const Process& self, QpContext& qp) noexcept {
  if (qp.state == IBV_QPS_SQD && qp.attr.en_sqd_async_notify != 0)
    raise_event(self, qp.shared, qp.id, IBV_EVENT_SQ_DRAINED);
}

}  // namespace uroce::engine
