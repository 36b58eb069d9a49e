#include "abi/ibverbs/watched.h"

#include "abi/ibverbs/boundary.h"
#include "engine/failure.h"
#include "inspect/fault/injector.h"
#include "verbs/ah.h"

namespace uroce::abi {
namespace {

inspect::Audit* running_audit() {
  return verbs::current_runtime() != nullptr ? verbs::current_runtime()->audit() : nullptr;
}

// A receive is decided by its sender, so its fault can strike only here. What had arrived behind it is flushed.
void apply_receive_faults(verbs::Cq& cq, ibv_wc& wc) {
  engine::Engine& engine = cq.owner().engine();
  const QueueNumber qpn{wc.qp_num};
  engine::QpContext* const found = engine.qps().find(qp_id(cq.owner().device().index(), qpn));
  if (wc.status != IBV_WC_SUCCESS || (wc.opcode & IBV_WC_RECV) == 0 || found == nullptr) return;
  engine::QpContext& qp = *found;
  if (qp.receive_failed) {
    wc.status = IBV_WC_WR_FLUSH_ERR;
  } else if (const fault::Spec* fault = fault::injector().hit(
                 fault::Kind::kCompletion,
                 {{cq.owner().device().name, qp.order, qpn, "RECV"}, "receive", ++qp.receives_polled})) {
    wc.status = static_cast<ibv_wc_status>(fault->status);
    qp.receive_failed = true;
    engine::record_failure(engine.self(), qp, reject(rule::kFaultInjected, "{}", std::string_view{fault->text}), true);
    engine::fail_qp(engine.self(), qp);
  }
}

}  // namespace

int injected_error(const char* call) noexcept {
  const int error = fault::injector().error_for_call(call);
  return error == 0 ? 0 : failed_with(error, call, {&rule::kFaultInjected});
}

int objection_to(const char* call, const void* object, std::string_view name, ibv_context* working_on) noexcept {
  Status status = verbs::quarantine() != nullptr ? verbs::quarantine()->check_alive(object, name) : Status{};
  if (status.ok() && working_on != nullptr) status = verbs::Context::of(working_on).device().check_working();
  return status.ok() ? injected_error(call) : failed(call, status);
}

int objection_to_handles(const ibv_qp* qp, const ibv_send_wr* wr) noexcept {
  for (; verbs::quarantine() != nullptr && qp->qp_type == IBV_QPT_UD && wr != nullptr; wr = wr->next) {
    if (const Status status = verbs::quarantine()->check_alive(wr->wr.ud.ah, verbs::Ah::kName); !status.ok())
      return failed("ibv_post_send", status);
  }
  return 0;
}

int receive_watched(const ReceiveCall& receiving, const std::function<Status()>& post, ibv_recv_wr*& wr,
                    ibv_recv_wr** bad_wr) noexcept {
  const auto& [call, queue, name, context, posted_from] = receiving;
  if (const int error = objection_to(call, queue, name, context); error != 0) return refused_whole(error, wr, bad_wr);
  inspect::Audit* audit = running_audit();
  if (audit == nullptr) return result_of_post(call, post(), wr, bad_wr);
  const ibv_recv_wr* posted = wr;
  const std::lock_guard no_completion_is_seen_meanwhile{audit->polling()};
  const int result = result_of_post(call, post(), wr, bad_wr);
  for (; posted != wr; posted = posted->next) audit->on_receive(queue, *posted, posted_from);
  return result;
}

void note_completions(verbs::Cq& cq, std::span<ibv_wc> completions) noexcept {
  for (ibv_wc& wc : completions) {
    apply_receive_faults(cq, wc);
    if (running_audit() == nullptr) continue;
    const std::lock_guard lock{running_audit()->polling()};
    running_audit()->on_completion(cq.owner().device().index(), wc);
  }
}

}  // namespace uroce::abi
