// libefa's calls on QPs.
#include "abi/efa/boundary.h"
#include "abi/efa/work_rings.h"
#include "abi/ibverbs/builders.h"

using namespace uroce;
using namespace uroce::abi;
using namespace uroce::abi::efa;

namespace {

ibv_qp* create_srd_qp(verbs::Context& context, ibv_qp_init_attr_ex& attr, const efadv::QpInitAttr& efa_attr) {
  const Profile& profile = context.profile();
  if (attr.qp_type != engine::kSrd)
    refuse(rule::kBadArgument, "qp_type is {}\n  fix: set it to IBV_QPT_DRIVER, or call ibv_create_qp",
           static_cast<int>(attr.qp_type));
  verbs::check_flags(efa_attr.reserved, 0, "reserved");
  if (efa_attr.driver_qp_type != efadv::kDriverTypeSrd)
    refuse(rule::kUnsupported, "driver_qp_type is {}\n  fix: set it to EFADV_QP_DRIVER_TYPE_SRD",
           efa_attr.driver_qp_type);
  verbs::check_supported(efa_attr.flags,
                         (profile.unsolicited_write_recv ? efadv::kQpUnsolicitedWriteRecv : 0) |
                             (profile.rdma_write ? efadv::kQpInlineWrite : 0),
                         "efadv_qp_init_attr.flags");
  verbs::check_supported(efa_attr.wr_flags, efadv::kWithProcessingHints, "wr_flags");
  return verbs::create_qp(context, attr, kBuilders,
                          verbs::VendorQpOptions{(efa_attr.flags & efadv::kQpUnsolicitedWriteRecv) != 0,
                                                 (efa_attr.flags & efadv::kQpInlineWrite) != 0});
}

void check_at_most(const char* field, uint32_t asked, uint32_t most) {
  if (asked > most) refuse(rule::kQueueCapacity, "{} is {}, and this EFA allows {}", field, asked, most);
}

// These two calls give their errors negated.
template <class Work>
int depth_or_error(const char* call, ibv_context* context, Work work) {
  uint32_t depth = 0;
  const int error =
      zero_or_errno_on_efa(call, context, [&](const verbs::Context& open) { depth = work(open.profile()); });
  return error == 0 ? static_cast<int>(depth) : -std::abs(error);
}

}  // namespace

ibv_qp* uroce_efadv_create_driver_qp(ibv_pd* pd, ibv_qp_init_attr* attr, uint32_t type) {
  return pointer_or_null_on_efa("efadv_create_driver_qp", pd->context, [&](verbs::Context& context) {
    ibv_qp_init_attr_ex extended = extended_with(*attr, pd);
    ibv_qp* qp = create_srd_qp(context, extended, {.driver_qp_type = type});
    attr->cap = extended.cap;
    return qp;
  });
}

ibv_qp* uroce_efadv_create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* attr, efadv::QpInitAttr* efa_attr,
                                 uint32_t inlen) {
  return pointer_or_null_on_efa("efadv_create_qp_ex", context, [&](verbs::Context& open) {
    return create_srd_qp(open, *attr, copy_in(efa_attr, inlen, offsetof(efadv::QpInitAttr, flags)));
  });
}

// A hint changes only how the card schedules its work.
efadv::QpCalls* uroce_efadv_qp_from_ibv_qp_ex(ibv_qp_ex* /*qp*/) {
  static efadv::QpCalls calls{0, [](efadv::QpCalls*, uint32_t) {}};
  return &calls;
}

int uroce_efadv_query_qp_wqs(ibv_qp* qp, efadv::WqAttr* sq_attr, efadv::WqAttr* rq_attr, uint32_t inlen) {
  return zero_or_errno_on_efa("efadv_query_qp_wqs", qp->context, [&](const verbs::Context&) {
    check_inlen(inlen, offsetof(efadv::WqAttr, caps));
    verbs::Qp& queues = verbs::Qp::of(find<verbs::QpHandle>(qp).as_public());
    if (queues.rings() == nullptr) queues.add_rings(std::make_unique<WorkRings>(queues));
    const auto& rings = static_cast<const WorkRings&>(*queues.rings());
    copy_out(sq_attr, inlen, rings.describe_sends());
    copy_out(rq_attr, inlen, rings.describe_receives());
  });
}

int uroce_efadv_get_max_sq_depth(ibv_context* context, efadv::SqDepthAttr* attr, uint32_t inlen) {
  return depth_or_error("efadv_get_max_sq_depth", context, [&](const Profile& profile) {
    check_inlen(inlen, sizeof *attr);
    verbs::check_flags(attr->comp_mask, 0, "comp_mask");
    check_at_most("max_send_sge", attr->max_send_sge, profile.max_send_sge);
    check_at_most("max_rdma_sge", attr->max_rdma_sge, profile.max_sge_rd);
    check_at_most("max_inline_data", attr->max_inline_data, profile.max_inline_data);
    return verbs::deepest_send_queue(
        profile, verbs::send_entry_bytes(attr->max_inline_data, (attr->flags & efadv::kDepthWithInlineWrite) != 0));
  });
}

int uroce_efadv_get_max_rq_depth(ibv_context* context, efadv::RqDepthAttr* attr, uint32_t inlen) {
  return depth_or_error("efadv_get_max_rq_depth", context, [&](const Profile& profile) {
    check_inlen(inlen, offsetof(efadv::RqDepthAttr, max_recv_sge) + sizeof attr->max_recv_sge);
    verbs::check_flags(attr->comp_mask, 0, "comp_mask");
    check_at_most("max_recv_sge", attr->max_recv_sge, profile.max_recv_sge);
    return profile.max_recv_wr / std::max(attr->max_recv_sge, 1U);
  });
}
