// Queue pairs, and posting to them.
#include "abi/ibverbs/boundary.h"
#include "abi/ibverbs/builders.h"
#include "abi/ibverbs/watched.h"
#include "verbs/qp.h"
#include "verbs/xrc_receive_qp.h"

using namespace uroce;
using namespace uroce::abi;
using verbs::Qp;
using verbs::QpHandle;
using Via = verbs::Sender::Via;

namespace {

Status check_postable(ibv_qp* qp) {
  if (qp->qp_type == IBV_QPT_XRC_RECV) [[unlikely]]
    return reject(rule::kBadArgument, "an XRC receive QP has no queues");
  return Qp::of(qp).inherited() ? inherited() : Status{};
}

int objection_to_post(const char* call, ibv_qp* qp) { return objection_to(call, qp, qp->context); }

int post_send(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) noexcept {
  if (fault::hooks_enabled()) [[unlikely]] {
    int error = objection_to_post("ibv_post_send", qp);
    if (error == 0) error = objection_to_requests(qp, wr);
    if (error != 0) return refused_whole(error, wr, bad_wr);
  }
  Status status = check_postable(qp);
  if (status.ok()) status = Qp::of(qp).sender().post(wr, Via::kPostSend, __builtin_return_address(0));
  return result_of_post("ibv_post_send", qp, status, wr, bad_wr);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) noexcept {
  const auto post = [&] {
    const Status status = check_postable(qp);
    return result_of_post("ibv_post_recv", qp, status.ok() ? Qp::of(qp).post_receives(wr) : status, wr, bad_wr);
  };
  if (fault::hooks_enabled()) [[unlikely]]
    return receive_watched(qp, __builtin_return_address(0), post, wr, bad_wr);
  return post();
}

int bind_mw(ibv_qp* qp, ibv_mw* mw, ibv_mw_bind* bind) noexcept {
  if (const int error = fault::hooks_enabled() ? objection_to_post("ibv_bind_mw", qp) : 0) return error;
  ibv_send_wr request{};
  request.wr_id = bind->wr_id;
  request.opcode = IBV_WR_BIND_MW;
  request.send_flags = bind->send_flags;
  request.bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info};
  ibv_send_wr* wr = &request;
  Status status = check_postable(qp);
  if (status.ok()) status = Qp::of(qp).sender().post(wr, Via::kBindMw, __builtin_return_address(0));
  if (status.ok()) mw->rkey = request.bind_mw.rkey;
  return error_number("ibv_bind_mw", status);
}

Qp& find_with_queues(const ibv_qp* pointer) {
  auto* qp = dynamic_cast<Qp*>(&find<QpHandle>(pointer));
  if (qp == nullptr) refuse(rule::kBadArgument, "an XRC receive QP has no queues");
  return *qp;
}

}  // namespace

ibv_qp_init_attr_ex uroce::abi::extended_with(const ibv_qp_init_attr& attr, ibv_pd* pd) {
  ibv_qp_init_attr_ex extended{};
  std::memcpy(&extended, &attr, offsetof(ibv_qp_init_attr_ex, comp_mask));
  extended.comp_mask = IBV_QP_INIT_ATTR_PD;
  extended.pd = pd;
  return extended;
}

void uroce::abi::add_qp_operations(verbs_context& table) {
  table.context.ops.post_send = post_send;
  table.context.ops.post_recv = post_recv;
  table.context.ops.bind_mw = bind_mw;
  table.create_qp_ex = [](ibv_context* context, ibv_qp_init_attr_ex* attr) {
    return pointer_or_null("ibv_create_qp_ex",
                           [&] { return verbs::create_qp(verbs::Context::find(context), *attr, kBuilders); });
  };
  table.open_qp = [](ibv_context* context, ibv_qp_open_attr* attr) {
    return create<verbs::XrcReceiveQp>("ibv_open_qp", context, std::as_const(*attr));
  };
}

UROCE_EXPORT ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  return pointer_or_null(__func__, [&] {
    ibv_qp_init_attr_ex attr = extended_with(*qp_init_attr, pd);
    ibv_qp* qp = verbs::create_qp(context_of(pd), attr, kBuilders);
    qp_init_attr->cap = attr.cap;
    return qp;
  });
}

UROCE_EXPORT ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  return qp->qp_type != IBV_QPT_XRC_RECV && Qp::of(qp).batch() != nullptr ? &Qp::of(qp) : nullptr;
}

UROCE_EXPORT int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  return zero_or_errno(__func__, [&] { find<QpHandle>(qp).modify(*attr, attr_mask); });
}

UROCE_EXPORT int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask, ibv_qp_init_attr* init_attr) {
  note_result(attr);
  note_result(init_attr);
  return zero_or_errno(__func__, [&] {
    auto& handle = find<QpHandle>(qp);
    verbs::check_offered(handle.owner().profile(), OptionalVerb::kQueryQp);
    if (handle.owner().device().is_efa()) verbs::check_efa_mask(attr_mask, true);
    handle.query(*attr, *init_attr);
  });
}

// Only a message's last bytes are sure to arrive last.
UROCE_EXPORT int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*op*/, uint32_t /*flags*/) { return 0; }

UROCE_EXPORT int ibv_destroy_qp(ibv_qp* qp) { return destroy_queue<QpHandle>(__func__, qp); }

UROCE_EXPORT int ibv_attach_mcast(ibv_qp* qp, const ibv_gid* gid, uint16_t /*lid*/) {
  return zero_or_errno(__func__, [&] { find_with_queues(qp).attach(std::bit_cast<proto::Gid>(*gid)); });
}

UROCE_EXPORT int ibv_detach_mcast(ibv_qp* qp, const ibv_gid* gid, uint16_t /*lid*/) {
  return zero_or_errno(__func__, [&] { find_with_queues(qp).detach(std::bit_cast<proto::Gid>(*gid)); });
}
