// libefa's calls on CQs.
#include "abi/efa/boundary.h"
#include "abi/efa/completion_ring.h"
#include "verbs/efa.h"

using namespace uroce;
using namespace uroce::abi;
using namespace uroce::abi::efa;

namespace {

int read_sgid(efadv::CqCalls* calls, ibv_gid* sgid) {
  auto& cq = *static_cast<verbs::Cq*>(calls);
  const auto gid = verbs::unknown_sender_of(cq.owner().runtime(), cq.cursor().of_engine);
  if (!gid) return -ENOENT;  // An answer.
  copy_out(sgid, sizeof *sgid, gid->bytes);
  return 0;
}

bool is_unsolicited(efadv::CqCalls* calls) {
  return verbs::is_unsolicited(static_cast<verbs::Cq*>(calls)->cursor().of_engine);
}

}  // namespace

ibv_cq_ex* uroce_efadv_create_cq(ibv_context* context, ibv_cq_init_attr_ex* attr, efadv::CqInitAttr* efa_attr,
                                 uint32_t inlen) {
  return pointer_or_null_on_efa("efadv_create_cq", context, [&](verbs::Context& open) -> ibv_cq_ex* {
    const efadv::CqInitAttr asked = copy_in(efa_attr, inlen, offsetof(efadv::CqInitAttr, flags));
    verbs::check_supported(
        asked.wc_flags,
        efadv::kWithSgid | (open.profile().unsolicited_write_recv ? uint64_t{efadv::kWithIsUnsolicited} : 0),
        "efadv_cq_init_attr.wc_flags");
    verbs::check_supported(asked.flags, 0, "efadv_cq_init_attr.flags");
    verbs::Cq& cq = create_cq(open, *attr);
    attr->cqe = cq.cqe;
    // As in libefa, a function that was not asked for stays null.
    if ((asked.wc_flags & efadv::kWithSgid) != 0) cq.wc_read_sgid = read_sgid;
    if ((asked.wc_flags & efadv::kWithIsUnsolicited) != 0) cq.wc_is_unsolicited = is_unsolicited;
    return &cq;
  });
}

efadv::CqCalls* uroce_efadv_cq_from_ibv_cq_ex(ibv_cq_ex* cq) { return static_cast<verbs::Cq*>(cq); }

int uroce_efadv_query_cq(ibv_cq* cq, efadv::CqAttr* attr, uint32_t inlen) {
  return zero_or_errno_on_efa("efadv_query_cq", cq->context, [&](const verbs::Context&) {
    check_inlen(inlen, offsetof(efadv::CqAttr, doorbell));
    auto& queue = find<verbs::Cq>(cq);
    if (!queue.ring()) queue.ring() = std::make_unique<CompletionRing>(queue);
    copy_out(attr, inlen, static_cast<const CompletionRing&>(*queue.ring()).describe());
  });
}
