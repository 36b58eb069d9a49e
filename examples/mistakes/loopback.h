// What the examples share: one RC QP that is connected to itself, and a registered buffer.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdio>
#include <cstdlib>

inline constexpr int kRights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

template <class T>
T* checked(T* pointer, const char* what) {
  if (pointer != nullptr) return pointer;
  std::perror(what);
  std::exit(1);
}

// False, with errno set, if a step fails.
inline bool connect_to_itself(ibv_qp* qp) {
  ibv_qp_attr attr{};
  attr.port_num = attr.ah_attr.port_num = 1;
  attr.qp_access_flags = kRights;
  attr.max_rd_atomic = attr.max_dest_rd_atomic = 1;
  attr.path_mtu = IBV_MTU_1024;
  attr.dest_qp_num = qp->qp_num;
  attr.ah_attr.is_global = attr.ah_attr.grh.sgid_index = 1;
  attr.timeout = 12;
  attr.retry_cnt = 3;
  attr.rnr_retry = 7;
  const auto move_to = [&](ibv_qp_state state, int mask) {
    attr.qp_state = state;
    return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0;
  };
  return ibv_query_gid(qp->context, 1, 1, &attr.ah_attr.grh.dgid) == 0 &&
         move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) &&
         move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) &&
         move_to(IBV_QPS_RTS,
                 IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

struct Loopback {
  explicit Loopback(int device = 0) {
    ibv_device** devices = checked(ibv_get_device_list(nullptr), "ibv_get_device_list");
    context = checked(ibv_open_device(checked(devices[device], "the device")), "ibv_open_device");
    ibv_free_device_list(devices);
    pd = checked(ibv_alloc_pd(context), "ibv_alloc_pd");
    mr = checked(ibv_reg_mr(pd, buffer.data(), buffer.size(), kRights), "ibv_reg_mr");
    cq = checked(ibv_create_cq(context, 32, nullptr, nullptr, 0), "ibv_create_cq");
    ibv_qp_init_attr attr{nullptr, cq, cq, nullptr, {16, 16, 1, 1, 0}, IBV_QPT_RC, 0};
    qp = checked(ibv_create_qp(pd, &attr), "ibv_create_qp");
    checked(connect_to_itself(qp) ? qp : nullptr, "ibv_modify_qp");
  }
  Loopback(const Loopback&) = delete;
  ~Loopback() {
    ibv_destroy_qp(qp);
    ibv_destroy_cq(cq);
    ibv_dereg_mr(mr);
    ibv_dealloc_pd(pd);
    ibv_close_device(context);
  }

  // From the start of the buffer to `offset` in it.
  ibv_send_wr* write(uint32_t length, size_t offset, unsigned flags = IBV_SEND_SIGNALED) {
    sge = {reinterpret_cast<uintptr_t>(buffer.data()), length, mr->lkey};
    wr = {0, nullptr, &sge, 1, IBV_WR_RDMA_WRITE, flags};
    wr.wr.rdma = {sge.addr + offset, mr->rkey};
    return &wr;
  }

  // From `offset` in the buffer to `to` in it.
  ibv_send_wr* read(uint32_t length, size_t offset, size_t to) {
    write(length, offset)->opcode = IBV_WR_RDMA_READ;
    sge.addr += to;
    return &wr;
  }

  ibv_wc_status completion() const {
    ibv_wc wc{};
    int found = 0;
    while (found == 0) found = ibv_poll_cq(cq, 1, &wc);
    return found == 1 ? wc.status : IBV_WC_GENERAL_ERR;
  }

  std::array<char, 4096> buffer{};
  ibv_context* context;
  ibv_pd* pd;
  ibv_mr* mr;
  ibv_cq* cq;
  ibv_qp* qp;
  ibv_sge sge{};
  ibv_send_wr wr{};
  ibv_send_wr* bad = nullptr;
};
