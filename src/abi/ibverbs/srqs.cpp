// Shared receive queues.
#include "abi/ibverbs/boundary.h"
#include "abi/ibverbs/watched.h"
#include "verbs/srq.h"

using namespace uroce;
using namespace uroce::abi;
using verbs::Srq;

namespace {

int post_srq_recv(ibv_srq* pointer, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) noexcept {
  Srq& srq = *static_cast<Srq*>(pointer);
  const auto post = [&] {
    return result_of_post("ibv_post_srq_recv", pointer, srq.inherited() ? inherited() : srq.post(wr), wr, bad_wr);
  };
  if (fault::hooks_enabled()) [[unlikely]]
    return receive_watched(pointer, __builtin_return_address(0), post, wr, bad_wr);
  return post();
}

}  // namespace

void uroce::abi::add_srq_operations(verbs_context& table) {
  table.context.ops.post_srq_recv = post_srq_recv;
  table.create_srq_ex = [](ibv_context* context, ibv_srq_init_attr_ex* attr) {
    return create<Srq>("ibv_create_srq_ex", context, *attr);
  };
  table.get_srq_num = [](ibv_srq* srq, uint32_t* number) {
    note_result(number);
    return zero_or_errno("ibv_get_srq_num", [&] { *number = find<Srq>(srq).number(); });
  };
}

UROCE_EXPORT ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  return pointer_or_null(__func__, [&] {
    verbs::Context& context = context_of(pd);
    ibv_srq_init_attr_ex attr{srq_init_attr->srq_context,
                              srq_init_attr->attr,
                              IBV_SRQ_INIT_ATTR_PD,
                              IBV_SRQT_BASIC,
                              pd,
                              nullptr,
                              nullptr,
                              {}};
    ibv_srq* srq = context.objects().create<Srq>(context, attr);
    srq_init_attr->attr = attr.attr;
    return srq;
  });
}

UROCE_EXPORT int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
  return zero_or_errno(__func__, [&] { find<Srq>(srq).modify(*srq_attr, srq_attr_mask); });
}

UROCE_EXPORT int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* srq_attr) {
  note_result(srq_attr);
  return zero_or_errno(__func__, [&] { *srq_attr = find<Srq>(srq).query(); });
}

UROCE_EXPORT int ibv_destroy_srq(ibv_srq* srq) { return destroy_queue<Srq>(__func__, srq); }
