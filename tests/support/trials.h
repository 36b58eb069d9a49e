// Short ways to try something that a device may refuse, and to read what it then said.
#pragma once

#include "support/side.h"

namespace uroce::test {

// One process, which uses the port's last GID.
inline void under(const char* profile, const char* overrides, const SideBody& body) {
  run_configured({{"UROCE_PROFILE", profile}, {"UROCE_SET", overrides}}, {[&](Side& side) {
                   ibv_gid_entry entry{};
                   for (side.gid_index = 3; ibv_query_gid_ex(side.context, 1, side.gid_index, &entry, 0) != 0;)
                     --side.gid_index;
                   body(side);
                 }});
}
inline void under(const char* profile, const SideBody& body) { under(profile, "", body); }

inline ibv_qp* connected_to_itself(const Side& side, const QpOptions& options = {}) {
  ibv_qp* qp = side.new_qp(options);
  side.connect(qp, side.address_of(qp), options);
  return qp;
}

struct Created {
  int error;
  ibv_qp_cap cap;
  ibv_qp* qp;
};
inline Created try_qp(const Side& side, ibv_qp_cap cap, ibv_qp_type type = IBV_QPT_RC, ibv_srq* srq = nullptr) {
  ibv_qp_init_attr attr{nullptr, side.cq, side.cq, srq, cap, type, 0};
  ibv_qp* qp = ibv_create_qp(side.pd, &attr);
  return {refusal(qp), attr.cap, qp};
}

inline int try_rtr(const Side& side, ibv_qp* qp, const ibv_ah_attr& path, uint32_t peer = 0, uint8_t depth = 1) {
  side.to_init(qp);
  ibv_qp_attr attr{.qp_state = IBV_QPS_RTR,
                   .path_mtu = IBV_MTU_1024,
                   .rq_psn = QpOptions{}.psn,
                   .dest_qp_num = peer != 0 ? peer : qp->qp_num,
                   .ah_attr = path,
                   .max_dest_rd_atomic = depth};
  return ibv_modify_qp(qp, &attr,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

inline ibv_port_attr port_of(const Side& side) {
  ibv_port_attr port{};
  MUST(ibv_query_port(side.context, 1, &port));
  return port;
}

inline void expect_said(const std::string& rule, std::initializer_list<std::string> phrases) {
  EXPECT_THAT(explanations(), testing::HasSubstr("[" + rule + "]"));
  for (const std::string& phrase : phrases) EXPECT_THAT(explanations(), testing::HasSubstr(phrase));
}

}  // namespace uroce::test
