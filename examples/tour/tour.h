// What the scenes share: a device, a buffer, and RC QPs that are connected to themselves.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kRights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };

static struct ibv_context* context;
static struct ibv_device_attr limits;
static struct ibv_pd* pd;
static struct ibv_cq* cq;
static struct ibv_mr* region;
static uint64_t buffer[512];

// For the steps that a scene is not about.
static inline void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s failed\n", what);
  exit(1);
}

static inline const char* outcome(int error) { return error == 0 ? "success" : strerror(abs(error)); }

static inline void open_device(void) {
  setvbuf(stdout, NULL, _IOLBF, 0);  // Keeps our lines in order with uroce's.
  struct ibv_device** devices = ibv_get_device_list(NULL);
  require(devices != NULL && devices[0] != NULL, "finding a device");
  context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  require(context != NULL && ibv_query_device(context, &limits) == 0, "opening it");
  pd = ibv_alloc_pd(context);
  cq = ibv_create_cq(context, 64, NULL, NULL, 0);
  region = ibv_reg_mr(pd, buffer, sizeof buffer, kRights | IBV_ACCESS_REMOTE_ATOMIC);
  require(cq != NULL && region != NULL, "registering memory");
}

static inline struct ibv_qp* create_qp(uint32_t sges, struct ibv_srq* srq) {
  struct ibv_qp_init_attr attr = {
      .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {16, 16, sges, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  return ibv_create_qp(pd, &attr);
}

static inline int move_to_init(struct ibv_qp* qp, uint16_t pkey_index) {
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .pkey_index = pkey_index, .port_num = 1};
  attr.qp_access_flags = kRights | (limits.atomic_cap == IBV_ATOMIC_NONE ? 0 : IBV_ACCESS_REMOTE_ATOMIC);
  return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

static inline struct ibv_qp* connected_qp(struct ibv_srq* srq) {
  struct ibv_qp* qp = create_qp(1, srq);
  require(qp != NULL && move_to_init(qp, 0) == 0, "creating a QP");
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR,
                             .path_mtu = IBV_MTU_1024,
                             .dest_qp_num = qp->qp_num,
                             .ah_attr = {.grh = {.sgid_index = 1, .hop_limit = 1}, .is_global = 1, .port_num = 1},
                             .max_rd_atomic = 1,
                             .max_dest_rd_atomic = 1,
                             .timeout = 14,
                             .retry_cnt = 7};
  const int to_rtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  const int to_rts =
      IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  require(ibv_query_gid(context, 1, 1, &attr.ah_attr.grh.dgid) == 0 && ibv_modify_qp(qp, &attr, to_rtr) == 0, "RTR");
  attr.qp_state = IBV_QPS_RTS;
  require(ibv_modify_qp(qp, &attr, to_rts) == 0, "RTS");
  return qp;
}

static inline struct ibv_sge word(size_t index) {
  return (struct ibv_sge){(uintptr_t)&buffer[index], sizeof buffer[index], region->lkey};
}

static inline int post(struct ibv_qp* qp, struct ibv_send_wr request) {
  struct ibv_send_wr* refused = NULL;
  return ibv_post_send(qp, &request, &refused);
}

static inline const char* completion(void) {
  struct ibv_wc wc;
  int count = 0;
  while (count == 0) count = ibv_poll_cq(cq, 1, &wc);
  require(count == 1, "polling");
  return ibv_wc_status_str(wc.status);
}
