// libefa's queries of a device, an AH and a region.
#include "abi/efa/boundary.h"
#include "verbs/ah.h"
#include "verbs/efa.h"
#include "verbs/mr.h"

using namespace uroce;
using namespace uroce::abi;
using namespace uroce::abi::efa;

int uroce_efadv_query_device(ibv_context* context, efadv::DeviceAttr* attr, uint32_t inlen) {
  return zero_or_errno_on_efa("efadv_query_device", context, [&](const verbs::Context& open) {
    check_inlen(inlen, offsetof(efadv::DeviceAttr, device_caps));
    const Profile& profile = open.profile();
    efadv::DeviceAttr answer{
        .max_sq_wr = profile.max_send_wr,
        .max_rq_wr = profile.max_recv_wr,
        .max_sq_sge = static_cast<uint16_t>(profile.max_send_sge),
        .max_rq_sge = static_cast<uint16_t>(profile.max_recv_sge),
        .inline_buf_size = static_cast<uint16_t>(std::min(profile.max_inline_data, verbs::kInlineOfNarrowEntry)),
        .inline_buf_size_ex = static_cast<uint16_t>(profile.max_inline_data),
        .device_caps = efadv::kRnrRetry | efadv::kCqWithSgid,
        .max_rdma_size = profile.rdma_read || profile.rdma_write ? profile.max_rdma_size : 0};
    if (profile.unsolicited_write_recv) answer.device_caps |= efadv::kUnsolicitedWriteRecv;
    // A program that has no room for max_rdma_size is not told of these two.
    if (profile.rdma_read && inlen >= sizeof answer) answer.device_caps |= efadv::kRdmaRead;
    if (profile.rdma_write && inlen >= sizeof answer) answer.device_caps |= efadv::kRdmaWrite;
    copy_out(attr, inlen, answer);
  });
}

int uroce_efadv_query_ah(ibv_ah* ah, efadv::AhAttr* attr, uint32_t inlen) {
  return zero_or_errno_on_efa("efadv_query_ah", ah->context, [&](const verbs::Context&) {
    check_inlen(inlen, offsetof(efadv::AhAttr, ahn) + sizeof attr->ahn);
    copy_out(attr, inlen, efadv::AhAttr{.ahn = static_cast<uint16_t>(find<verbs::Ah>(ah).number())});
  });
}

// Its ids name the path to an accelerator's memory, so none is valid for the host's.
int uroce_efadv_query_mr(ibv_mr* mr, efadv::MrAttr* attr, uint32_t inlen) {
  return zero_or_errno_on_efa("efadv_query_mr", mr->context, [&](const verbs::Context&) {
    check_inlen(inlen, sizeof *attr);
    find<verbs::Mr>(mr);
    copy_out(attr, inlen, efadv::MrAttr{});
  });
}

void* uroce_efadv_create_comp_cntr(ibv_context* context, void* /*attr*/, void* /*efa_attr*/, uint32_t /*inlen*/) {
  return pointer_or_null_on_efa("efadv_create_comp_cntr", context, [](const verbs::Context&) -> void* {
    refuse(rule::kUnsupported, "device_caps lacks EFADV_DEVICE_ATTR_CAPS_COMP_CNTR");
  });
}
