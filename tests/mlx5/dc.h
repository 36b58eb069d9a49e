// Making DCIs and DCTs, and posting through calls.
#pragma once

#include <infiniband/mlx5dv.h>

#include "support/trials.h"

namespace uroce::test {

inline constexpr uint64_t kDcKey = 0x1122'3344'5566'7788;

struct DcAddress {
  ibv_gid gid;
  uint32_t dctn;
  Remote memory;
};

inline ibv_qp* new_dc_qp(const Side& side, const QpOptions& options, mlx5dv_qp_init_attr vendor) {
  ibv_cq* cq = options.cq != nullptr ? options.cq : side.cq;
  ibv_qp_init_attr_ex attr{nullptr, cq, cq, options.srq, options.cap, IBV_QPT_DRIVER, 0, IBV_QP_INIT_ATTR_PD, side.pd};
  if (vendor.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCI) {
    attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attr.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
                          IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  }
  vendor.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DC;
  return mlx5dv_create_qp(side.context, &attr, &vendor);
}

inline ibv_qp_attr dc_attributes(const Side& side, const QpOptions& options) {
  ibv_qp_attr attr{.path_mtu = options.mtu, .qp_access_flags = options.rights, .ah_attr = side.path_to({})};
  attr.max_rd_atomic = options.read_depth;
  attr.min_rnr_timer = options.rnr_timer;
  attr.port_num = side.port;
  attr.timeout = options.timeout;
  attr.retry_cnt = options.retries;
  attr.rnr_retry = options.rnr_retries;
  return attr;
}

inline int move_dc(ibv_qp* qp, ibv_qp_attr attr, ibv_qp_state state, int mask) {
  attr.qp_state = state;
  return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
}

inline void start_dci(const Side& side, ibv_qp* qp, const QpOptions& options = {}) {
  const ibv_qp_attr attr = dc_attributes(side, options);
  MUST(move_dc(qp, attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT));
  MUST(move_dc(qp, attr, IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_AV));
  MUST(move_dc(qp, attr, IBV_QPS_RTS,
               IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

inline ibv_qp* new_dci(const Side& side, const QpOptions& options = {},
                       std::optional<mlx5dv_dci_streams> streams = {}) {
  mlx5dv_qp_init_attr vendor{.comp_mask = streams ? uint64_t{MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS} : 0};
  vendor.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
  vendor.dc_init_attr.dci_streams = streams.value_or(mlx5dv_dci_streams{});
  ibv_qp* qp = must(new_dc_qp(side, options, vendor), "creating a DCI");
  start_dci(side, qp, options);
  return qp;
}

inline ibv_qp* new_dct(const Side& side, const QpOptions& options) {
  ibv_qp* qp = must(new_dc_qp(side, options, {.dc_init_attr = {MLX5DV_DCTYPE_DCT, {kDcKey}}}), "creating a DCT");
  const ibv_qp_attr attr = dc_attributes(side, options);
  MUST(move_dc(qp, attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
  MUST(move_dc(qp, attr, IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER));
  return qp;
}

// `build` adds one signalled request.
inline int try_build(ibv_qp* qp, uint64_t wr_id, const std::function<void(ibv_qp_ex*, mlx5dv_qp_ex*)>& build) {
  ibv_qp_ex* calls = ibv_qp_to_qp_ex(qp);
  ibv_wr_start(calls);
  calls->wr_id = wr_id;
  calls->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
  build(calls, mlx5dv_qp_ex_from_ibv_qp_ex(calls));
  return ibv_wr_complete(calls);
}

}  // namespace uroce::test
