// The least that a verbs program needs, for the measurements that perftest cannot make.
#pragma once

#include <infiniband/verbs.h>
#include <sys/mman.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>
#include <system_error>

namespace rig {

using Clock = std::chrono::steady_clock;

inline constexpr uint32_t kDepth = 64;
inline constexpr size_t kPage = 4096;
inline constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

inline void check(bool ok, const char* what) {
  if (!ok) throw std::system_error(errno, std::generic_category(), what);
}

template <class T>
T* made(T* object, const char* what) {
  check(object != nullptr, what);
  return object;
}

inline double seconds_since(Clock::time_point began) {
  return std::chrono::duration<double>(Clock::now() - began).count();
}

// tools.py reads these lines.
inline void report(const char* name, double value) { std::printf("%s %f\n", name, value); }

inline std::byte* pages(size_t size, int sharing = MAP_PRIVATE) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  check(mapped != MAP_FAILED, "mmap");
  return static_cast<std::byte*>(mapped);
}

inline ibv_sge part_of(const ibv_mr* region, size_t offset, uint32_t length) {
  return {reinterpret_cast<uintptr_t>(region->addr) + offset, length, region->lkey};
}

// What a peer needs to reach a QP and a region.
struct Card {
  ibv_gid gid;
  uint32_t qpn;
  uint32_t rkey;
  uint64_t address;
};

class Device {
 public:
  Device() {
    ibv_device** list = made(ibv_get_device_list(nullptr), "ibv_get_device_list");
    context_ = made(ibv_open_device(made(list[0], "a device")), "ibv_open_device");
    ibv_free_device_list(list);
    pd_ = made(ibv_alloc_pd(context_), "ibv_alloc_pd");
    check(ibv_query_port(context_, 1, &port_) == 0, "ibv_query_port");
    const bool is_efa = port_.link_layer == IBV_LINK_LAYER_UNSPECIFIED;  // It has only one.
    for (ibv_gid_entry entry{}; is_efa ? gid_index_ < 0 : !is_ipv4(entry); gid_ = entry.gid) {
      check(++gid_index_ < port_.gid_tbl_len, "looking for an IPv4 GID");
      ibv_query_gid_ex(context_, 1, gid_index_, &entry, 0);
    }
  }

  ibv_pd* pd() const { return pd_; }
  ibv_mr* region(std::byte* memory, size_t size) const {
    return made(ibv_reg_mr(pd_, memory, size, kAccess), "ibv_reg_mr");
  }
  ibv_mr* region(size_t size) const { return region(static_cast<std::byte*>(std::memset(pages(size), 1, size)), size); }
  ibv_comp_channel* channel() const { return made(ibv_create_comp_channel(context_), "ibv_create_comp_channel"); }
  ibv_cq* cq(int entries = 4 * kDepth, ibv_comp_channel* events = nullptr) const {
    return made(ibv_create_cq(context_, entries, nullptr, events, 0), "ibv_create_cq");
  }

  ibv_qp* qp(ibv_cq* send_cq, ibv_cq* recv_cq) const {
    ibv_qp_init_attr attr{nullptr, send_cq, recv_cq, nullptr, {kDepth, kDepth, 1, 1, 0}, IBV_QPT_RC, 0};
    return made(ibv_create_qp(pd_, &attr), "ibv_create_qp");
  }

  Card card(const ibv_qp* qp, const ibv_mr* region) const {
    return {gid_, qp->qp_num, region->rkey, reinterpret_cast<uintptr_t>(region->addr)};
  }

  void connect(ibv_qp* qp, const Card& peer) const {
    ibv_qp_attr attr{};
    attr.port_num = attr.ah_attr.port_num = attr.ah_attr.is_global = attr.max_rd_atomic = attr.max_dest_rd_atomic = 1;
    attr.qp_access_flags = kAccess;
    attr.path_mtu = port_.active_mtu;
    attr.dest_qp_num = peer.qpn;
    attr.ah_attr.grh = {peer.gid, 0, static_cast<uint8_t>(gid_index_), 64, 0};
    attr.min_rnr_timer = 12;
    attr.timeout = 14;
    attr.retry_cnt = attr.rnr_retry = 7;
    const auto move_to = [&](ibv_qp_state state, int mask) {
      attr.qp_state = state;
      check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask) == 0, "ibv_modify_qp");
    };
    move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                             IBV_QP_MIN_RNR_TIMER);
    move_to(IBV_QPS_RTS,
            IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  }

 private:
  static bool is_ipv4(const ibv_gid_entry& entry) {
    return entry.gid_type == IBV_GID_TYPE_ROCE_V2 && entry.gid.global.subnet_prefix == 0;
  }

  ibv_context* context_;
  ibv_pd* pd_;
  ibv_port_attr port_{};
  ibv_gid gid_{};
  int gid_index_ = -1;
};

inline ibv_send_wr request(ibv_wr_opcode opcode, ibv_sge& sge, const Card& peer, bool signalled) {
  ibv_send_wr wr{0, nullptr, &sge, 1, opcode, signalled ? unsigned{IBV_SEND_SIGNALED} : 0};
  wr.wr.rdma = {peer.address, peer.rkey};
  return wr;
}

inline void post(ibv_qp* qp, ibv_wr_opcode opcode, ibv_sge sge, const Card& peer, bool signalled = true) {
  ibv_send_wr wr = request(opcode, sge, peer, signalled);
  ibv_send_wr* refused = nullptr;
  check(ibv_post_send(qp, &wr, &refused) == 0, "ibv_post_send");
}

inline void post_receive(ibv_qp* qp, ibv_sge sge, uint64_t id = 0) {
  ibv_recv_wr wr{id, nullptr, &sge, 1};
  ibv_recv_wr* refused = nullptr;
  check(ibv_post_recv(qp, &wr, &refused) == 0, "ibv_post_recv");
}

// Each program sets an alarm, which limits this wait.
inline ibv_wc await(ibv_cq* cq) {
  ibv_wc wc{};
  int found = 0;
  while (found == 0) found = ibv_poll_cq(cq, 1, &wc);
  check(found == 1 && wc.status == IBV_WC_SUCCESS, ibv_wc_status_str(wc.status));
  return wc;
}

// Two QPs of this process, connected to each other.
struct Pair {
  Pair(const Device& device, ibv_cq* cq, const ibv_mr* region)
      : cq(cq), near(device.qp(cq, cq)), far(device.qp(cq, cq)), target(device.card(far, region)) {
    device.connect(near, target);
    device.connect(far, device.card(near, region));
  }

  ibv_cq* cq;
  ibv_qp* near;
  ibv_qp* far;
  Card target;
};

}  // namespace rig
