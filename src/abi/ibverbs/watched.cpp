#include "abi/ibverbs/watched.h"

#include "abi/ibverbs/boundary.h"
#include "diag/trace.h"
#include "engine/failure.h"
#include "inspect/fault/injector.h"
#include "inspect/hooks/tracing.h"

namespace uroce::abi {
namespace {

// A receive is decided by its sender, so its fault can strike only here. What had arrived behind it is flushed.
void apply_receive_faults(verbs::Cq& cq, ibv_wc& wc) {
  engine::Engine& engine = cq.owner().engine();
  const QueueNumber qpn{wc.qp_num};
  engine::QpContext* const found = engine.qps().find(qp_id(cq.owner().device().index(), qpn));
  if (wc.status != IBV_WC_SUCCESS || !engine::is_receive(wc) || found == nullptr) return;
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

struct ReceiveCall {
  const void* queue;  // The ibv_qp or the ibv_srq.
  const engine::ReceiveQueue* receives;
  QpId qp;
  const void* posted_from;
};

int watch_receives(const ReceiveCall& call, const std::function<int()>& post, ibv_recv_wr*& wr) {
  inspect::Audit* audit = running_audit();
  if (verbs::current_runtime() == nullptr || (audit == nullptr && !diag::is_tracing())) return post();
  const void* site = diag::CallSite::keep(call.posted_from);
  const ibv_recv_wr* posted = wr;
  const std::lock_guard lock{verbs::current_runtime()->posting_receives()};
  if (audit != nullptr) audit->before_receives(call.queue, posted, site);
  const int result = post();
  if (audit != nullptr) audit->after_receives(call.queue, wr);
  for (; posted != wr; posted = posted->next) inspect::trace_receive(call.qp, call.receives, *posted);
  return result;
}

int use_after_destroy(const char* call, const void* queue) {
  const Status named = verbs::quarantine() != nullptr ? verbs::quarantine()->check_alive(queue) : Status{};
  return failed(call, named.ok() ? reject(rule::kStaleObject, "the queue at {} was destroyed", queue) : named);
}

}  // namespace

int injected_error(const char* call) noexcept {
  const int error = fault::injector().error_for_call(call);
  return error == 0 ? 0 : failed_with(error, call, {&rule::kFaultInjected});
}

int objection_to(const char* call, const void* object, ibv_context* working_on) noexcept {
  Status status = verbs::quarantine() != nullptr ? verbs::quarantine()->check_alive(object) : Status{};
  if (status.ok() && working_on != nullptr) status = verbs::Context::of(working_on).device().check_working();
  return status.ok() ? injected_error(call) : failed(call, status);
}

int objection_to_requests(const ibv_qp* qp, const ibv_send_wr* wr) noexcept {
  if (inspect::Audit* audit = running_audit()) audit->before_posting(wr);
  const bool has_ahs = qp->qp_type == IBV_QPT_UD || verbs::Context::of(qp->context).device().is_efa();
  for (; verbs::quarantine() != nullptr && has_ahs && wr != nullptr; wr = wr->next) {
    if (const Status status = verbs::quarantine()->check_alive(wr->wr.ud.ah); !status.ok())
      return failed("ibv_post_send", status);
  }
  return 0;
}

int receive_watched(ibv_qp* qp, const void* posted_from, const std::function<int()>& post, ibv_recv_wr*& wr,
                    ibv_recv_wr** bad_wr) noexcept {
  if (const int error = objection_to("ibv_post_recv", qp, qp->context); error != 0)
    return refused_whole(error, wr, bad_wr);
  if (qp->qp_type == IBV_QPT_XRC_RECV || verbs::Qp::of(qp).inherited()) return post();
  return note_receives(verbs::Qp::of(qp), posted_from, post, wr);
}

int note_receives(verbs::Qp& qp, const void* posted_from, const std::function<int()>& post, ibv_recv_wr*& wr) noexcept {
  const engine::QpContext& context = qp.qp_context();
  return watch_receives({qp.as_public(), context.receives, context.id, posted_from}, post, wr);
}

int receive_watched(ibv_srq* srq, const void* posted_from, const std::function<int()>& post, ibv_recv_wr*& wr,
                    ibv_recv_wr** bad_wr) noexcept {
  if (const int error = objection_to("ibv_post_srq_recv", srq, srq->context); error != 0)
    return refused_whole(error, wr, bad_wr);
  return note_receives(*static_cast<verbs::Srq*>(srq), posted_from, post, wr);
}

int note_receives(verbs::Srq& srq, const void* posted_from, const std::function<int()>& post,
                  ibv_recv_wr*& wr) noexcept {
  return watch_receives({static_cast<ibv_srq*>(&srq), &srq.queue(), QpId::kNone, posted_from}, post, wr);
}

ibv_context* context_of_the_destroyed() {
  static ibv_context context = [] {
    ibv_context made{};
    made.ops.post_send = [](ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
      return refused_whole(use_after_destroy("ibv_post_send", qp), wr, bad_wr);
    };
    made.ops.post_recv = [](ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
      return refused_whole(use_after_destroy("ibv_post_recv", qp), wr, bad_wr);
    };
    made.ops.post_srq_recv = [](ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
      return refused_whole(use_after_destroy("ibv_post_srq_recv", srq), wr, bad_wr);
    };
    made.ops.poll_cq = [](ibv_cq* cq, int, ibv_wc*) { return -std::abs(use_after_destroy("ibv_poll_cq", cq)); };
    made.ops.req_notify_cq = [](ibv_cq* cq, int) { return use_after_destroy("ibv_req_notify_cq", cq); };
    return made;
  }();
  return &context;
}

void note_completions(verbs::Cq& cq, std::span<ibv_wc> completions) noexcept {
  inspect::Audit* audit = running_audit();
  if (audit != nullptr && completions.empty()) audit->on_empty_poll();
  note_result(completions.data(), completions.size_bytes());
  for (ibv_wc& wc : completions) {
    apply_receive_faults(cq, wc);
    if (audit == nullptr && !diag::is_tracing()) continue;
    const std::lock_guard lock{cq.owner().runtime().posting_receives()};
    inspect::trace_completion(cq.owner().engine(), cq.owner().device().index(), wc);
    if (audit != nullptr) audit->on_completion(cq.owner().device().index(), wc);
  }
}

}  // namespace uroce::abi
