// Verbs that this device does not offer. Each answers EOPNOTSUPP in its own convention.
#include "abi/ibverbs/boundary.h"

using uroce::abi::unsupported;

namespace {

std::nullptr_t none(const char* call) {
  unsupported(call);
  return nullptr;
}

int minus_one(const char* call) {
  unsupported(call);
  return -1;
}

// Stock tools and libraries call these on every device to learn what it has: an answer, not a mistake.
int not_offered() { return errno = EOPNOTSUPP; }  // An answer.

}  // namespace

void uroce::abi::add_unsupported_operations(verbs_context& table) {
  table.ibv_create_flow = [](auto...) -> ibv_flow* { return none("ibv_create_flow"); };
  table.create_flow_action_esp = [](auto...) -> ibv_flow_action* { return none("ibv_create_flow_action_esp"); };
  table.create_wq = [](auto...) -> ibv_wq* { return none("ibv_create_wq"); };
  table.create_rwq_ind_table = [](auto...) -> ibv_rwq_ind_table* { return none("ibv_create_rwq_ind_table"); };
  table.create_counters = [](auto...) -> ibv_counters* { return none("ibv_create_counters"); };
  table.post_srq_ops = [](auto...) { return unsupported("ibv_post_srq_ops"); };
  table.modify_qp_rate_limit = [](auto...) { return unsupported("ibv_modify_qp_rate_limit"); };
}

UROCE_EXPORT int ibv_query_ece(ibv_qp* /*qp*/, ibv_ece* /*ece*/) { return not_offered(); }
UROCE_EXPORT_UNDECLARED(int, _ibv_query_comp_cntr_caps, ()) { return not_offered(); }

UROCE_EXPORT int ibv_set_ece(ibv_qp* /*qp*/, ibv_ece* /*ece*/) { return unsupported(__func__); }
UROCE_EXPORT int ibv_resolve_eth_l2_from_gid(ibv_context* /*context*/, ibv_ah_attr* /*attr*/, uint8_t* /*eth_mac*/,
                                             uint16_t* /*vid*/) {
  return unsupported(__func__);
}
UROCE_EXPORT void ibv_register_driver() {}

// Older headers lack these. They look at no argument, so none is declared.
UROCE_EXPORT_UNDECLARED(void*, ibv_alloc_dmah, ()) { return none("ibv_alloc_dmah"); }
UROCE_EXPORT_UNDECLARED(int, ibv_dealloc_dmah, ()) { return unsupported("ibv_dealloc_dmah"); }
UROCE_EXPORT_UNDECLARED(int, ibv_dm_export_dmabuf_fd, ()) { return minus_one("ibv_dm_export_dmabuf_fd"); }
UROCE_EXPORT_UNDECLARED(int, ibv_export_buf_dmabuf_fd, ()) { return minus_one("ibv_export_buf_dmabuf_fd"); }
UROCE_EXPORT_UNDECLARED(void*, ibv_create_comp_cntr, ()) { return none("ibv_create_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_destroy_comp_cntr, ()) { return unsupported("ibv_destroy_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_inc_comp_cntr, ()) { return unsupported("ibv_inc_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_inc_err_comp_cntr, ()) { return unsupported("ibv_inc_err_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_read_comp_cntr, ()) { return unsupported("ibv_read_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_read_err_comp_cntr, ()) { return unsupported("ibv_read_err_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_set_comp_cntr, ()) { return unsupported("ibv_set_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_set_err_comp_cntr, ()) { return unsupported("ibv_set_err_comp_cntr"); }
UROCE_EXPORT_UNDECLARED(int, ibv_qp_attach_comp_cntr, ()) { return unsupported("ibv_qp_attach_comp_cntr"); }
