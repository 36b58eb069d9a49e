// Tries each limit and each refusal of the first device, and prints what happened. Two devices that behave alike
// print the same.
#include <fcntl.h>

#include <cstring>
#include <iostream>

#include "support/side.h"

namespace uroce::test {
namespace {

std::string error_name(int error) {
  return error == 0 ? "ok" : (error < 0 ? "-" : "") + std::string{strerrorname_np(std::abs(error))};
}

template <class... Parts>
void say(const Parts&... parts) {
  ((std::cout << parts << ' '), ...) << std::endl;
}

void say_error(const std::string& what, int error) { say(what + ":", error_name(error)); }

void print_limits(const Side& side) {
  const ibv_device_attr& d = side.limits;
  ibv_port_attr port{};
  MUST(ibv_query_port(side.context, 1, &port));
  say("identity:", d.vendor_id, d.vendor_part_id, d.hw_ver, d.fw_ver, +d.phys_port_cnt, d.atomic_cap);
  say("QPs:", d.max_qp, d.max_qp_wr, d.max_sge, d.max_sge_rd, d.max_qp_rd_atom, d.max_qp_init_rd_atom,
      d.max_res_rd_atom);
  say("queues:", d.max_cq, d.max_cqe, d.max_srq, d.max_srq_wr, d.max_srq_sge);
  say("memory:", d.max_pd, d.max_mr, d.max_mw, d.max_mr_size, d.page_size_cap);
  say("addresses:", d.max_ah, d.max_mcast_grp, d.max_mcast_qp_attach, d.max_total_mcast_qp_attach, d.max_pkeys);
  say("port:", port.max_mtu, port.active_mtu, port.max_msg_sz, port.gid_tbl_len, port.pkey_tbl_len, +port.link_layer,
      +port.flags, port.port_cap_flags);
}

void try_qps(const Side& side) {
  const uint32_t depth = side.limits.max_qp_wr;
  const uint32_t sges = side.limits.max_sge;
  for (const ibv_qp_cap cap : {ibv_qp_cap{1, 1, 1, 1, 0},
                               {5, 8, 2, 3, 0},
                               {100, 128, 1, 1, 100},
                               {0, 0, 0, 0, 0},
                               {depth, 1, 1, 1, 0},
                               {depth + 1, 1, 1, 1, 0},
                               {1, depth, 1, 1, 0},
                               {1, depth + 1, 1, 1, 0},
                               {1, 1, sges, sges, 0},
                               {1, 1, sges + 1, 1, 0},
                               {1, 1, 1, sges + 1, 0},
                               {1, 1, 1, 1, 512},
                               {1, 1, 1, 1, 513}}) {
    ibv_qp_init_attr attr{nullptr, side.cq, side.cq, nullptr, cap, IBV_QPT_RC, 0};
    ibv_qp* qp = ibv_create_qp(side.pd, &attr);
    say("QP", cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge, cap.max_inline_data, ":",
        error_name(refusal(qp)));
    if (qp == nullptr) continue;
    say("  granted", attr.cap.max_send_wr, attr.cap.max_recv_wr, attr.cap.max_send_sge, attr.cap.max_recv_sge,
        attr.cap.max_inline_data);
    const ibv_qp_cap queried = attributes_of(qp).cap;
    say("  queried", queried.max_send_wr, queried.max_recv_wr, queried.max_send_sge, queried.max_recv_sge,
        queried.max_inline_data);
    MUST(ibv_destroy_qp(qp));
  }
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND, IBV_QPT_RAW_PACKET}) {
    ibv_qp_init_attr attr{nullptr, side.cq, side.cq, nullptr, {1, 1, 1, 1, 0}, type, 0};
    say_error("QP type " + std::to_string(type), refusal(ibv_create_qp(side.pd, &attr)));
  }
  ibv_qp_init_attr shared{nullptr, side.cq, side.cq, side.new_srq(1), {1, depth + 1, 1, 1, 0}, IBV_QPT_RC, 0};
  say_error("QP with an SRQ and too many receives", refusal(ibv_create_qp(side.pd, &shared)));
}

void try_cqs_and_srqs(const Side& side) {
  for (const int size : {0, 1, 8, 100, side.limits.max_cqe, side.limits.max_cqe + 1}) {
    const ibv_cq* cq = ibv_create_cq(side.context, size, nullptr, nullptr, 0);
    say("CQ", size, ":", error_name(refusal(cq)), cq == nullptr ? 0 : cq->cqe);
    ibv_cq* resized = side.new_cq(4);
    say("  resized:", error_name(ibv_resize_cq(resized, size)), resized->cqe);
  }
  say_error("comp_vector", refusal(ibv_create_cq(side.context, 1, nullptr, nullptr, side.context->num_comp_vectors)));
  const uint32_t depth = side.limits.max_srq_wr;
  const uint32_t sges = side.limits.max_srq_sge;
  for (const ibv_srq_attr asked :
       {ibv_srq_attr{0, 1}, {1, 0}, {8, 3}, {100, sges}, {1, sges + 1}, {depth, 1}, {depth + 1, 1}}) {
    ibv_srq_init_attr attr{nullptr, asked};
    ibv_srq* srq = ibv_create_srq(side.pd, &attr);
    say("SRQ", asked.max_wr, asked.max_sge, ":", error_name(refusal(srq)), attr.attr.max_wr, attr.attr.max_sge);
    if (srq == nullptr) continue;
    MUST(ibv_query_srq(srq, &attr.attr));
    say("  queried", attr.attr.max_wr, attr.attr.max_sge);
    MUST(ibv_destroy_srq(srq));
  }
  ibv_srq_attr change{20, 0, 1000};
  say_error("SRQ limit above its size", ibv_modify_srq(side.new_srq(7), &change, IBV_SRQ_LIMIT));
  say_error("SRQ resize", ibv_modify_srq(side.new_srq(7), &change, IBV_SRQ_MAX_WR));
}

void try_counts(const Side& side) {
  ibv_ah_attr path = side.path_to(side.address_of(side.new_qp()).gid);
  std::vector<ibv_ah*> handles;
  while (ibv_ah* ah = ibv_create_ah(side.pd, &path)) handles.push_back(ah);
  say("address handles:", handles.size(), error_name(errno));
  for (ibv_ah* ah : handles) MUST(ibv_destroy_ah(ah));
  const ibv_gid group{{0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7}};
  int members = 0;
  int error = 0;
  while ((error = ibv_attach_mcast(side.new_qp({.type = IBV_QPT_UD}), &group, 0)) == 0) ++members;
  say("members of a group:", members, error_name(error));
  say_error("attaching RC", ibv_attach_mcast(side.new_qp(), &group, 0));
  say_error("freeing a PD in use", ibv_dealloc_pd(side.pd));
  say_error("destroying a CQ in use", ibv_destroy_cq(side.cq));
}

void try_memory_and_optional_verbs(const Side& side) {
  void* page = map_pages(kPage).data();
  say_error("empty region", refusal(ibv_reg_mr(side.pd, page, 0, 0)));
  say_error("remote write without local", refusal(ibv_reg_mr(side.pd, page, 8, IBV_ACCESS_REMOTE_WRITE)));
  say_error("unmapped region", refusal(ibv_reg_mr(side.pd, nullptr, 8, 0)));
  say_error("on demand", refusal(ibv_reg_mr(side.pd, page, 8, IBV_ACCESS_ON_DEMAND)));
  say("rereg_mr:", ibv_rereg_mr(side.buffer(8).mr, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, kReadWrite));
  say_error("null region", refusal(ibv_alloc_null_mr(side.pd)));
  say_error("window", refusal(ibv_alloc_mw(side.pd, IBV_MW_TYPE_2)));
  ibv_alloc_dm_attr memory{64};
  say_error("device memory", refusal(ibv_alloc_dm(side.context, &memory)));
  ibv_td_init_attr thread{};
  say_error("thread domain", refusal(ibv_alloc_td(side.context, &thread)));
  ibv_parent_domain_init_attr parent{side.pd};
  say_error("parent domain", refusal(ibv_alloc_parent_domain(side.context, &parent)));
  ibv_xrcd_init_attr xrc{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  say_error("XRC domain", refusal(ibv_open_xrcd(side.context, &xrc)));
  ibv_cq_init_attr_ex extended{.cqe = 4};
  say_error("extended CQ", refusal(ibv_create_cq_ex(side.context, &extended)));
  extended.wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
  say_error("timestamps", refusal(ibv_create_cq_ex(side.context, &extended)));
  ibv_modify_cq_attr moderation{IBV_CQ_ATTR_MODERATE, {2, 2}};
  say_error("moderation", ibv_modify_cq(side.cq, &moderation));
  ibv_values_ex clock{IBV_VALUES_MASK_RAW_CLOCK};
  say_error("clock", ibv_query_rt_values_ex(side.context, &clock));
}

int error_of(const std::function<void()>& step) try {
  step();
  return 0;
} catch (const std::exception&) {
  return errno;
}

void try_transitions(const Side& side) {
  const auto to_rtr = [&](const char* what, const std::function<void(ibv_qp_attr&)>& change) {
    ibv_qp* qp = side.new_qp();
    side.to_init(qp);
    ibv_qp_attr attr{.qp_state = IBV_QPS_RTR,
                     .path_mtu = IBV_MTU_1024,
                     .dest_qp_num = qp->qp_num,
                     .ah_attr = side.path_to(side.address_of(qp).gid)};
    change(attr);
    say_error(what, ibv_modify_qp(qp, &attr,
                                  IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  };
  const int depth = side.limits.max_qp_rd_atom;
  to_rtr("no GRH", [](ibv_qp_attr& attr) { attr.ah_attr.is_global = 0; });
  to_rtr("empty GID", [](ibv_qp_attr& attr) { attr.ah_attr.grh.sgid_index = 9; });
  to_rtr("mixed families", [](ibv_qp_attr& attr) { attr.ah_attr.grh.sgid_index = 0; });
  to_rtr("unreachable peer", [](ibv_qp_attr& attr) {
    attr.ah_attr.grh.dgid = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 99}};
  });
  to_rtr("path MTU above the port's", [](ibv_qp_attr& attr) { attr.path_mtu = IBV_MTU_4096; });
  to_rtr("responder depth", [=](ibv_qp_attr& attr) { attr.max_dest_rd_atomic = depth; });
  to_rtr("responder depth + 1", [=](ibv_qp_attr& attr) { attr.max_dest_rd_atomic = depth + 1; });
  for (const int more : {0, 1}) {
    ibv_qp* qp = side.new_qp();
    const QpOptions options{.read_depth = static_cast<uint8_t>(side.limits.max_qp_init_rd_atom + more)};
    say_error("requester depth + " + std::to_string(more),
              error_of([&] { side.connect(qp, side.address_of(qp), options); }));
  }
  say_error("P_Key index", error_of([&] { side.to_init(side.new_qp(), {.pkey_index = 1}); }));
  say_error("RESET to RTS", move_to(side.new_qp(), IBV_QPS_RTS));
  say_error("INIT without attributes", move_to(side.new_qp(), IBV_QPS_INIT));
}

// Posts on a new QP that is connected to itself, and prints the refusal or the completion.
void try_send(const Side& side, const char* what, ibv_qp_type type, Request request) {
  const QpOptions options{.type = type, .cap = {7, 7, 4, 4, 64}, .cq = side.new_cq()};
  ibv_qp* qp = side.new_qp(options);
  side.connect(qp, side.address_of(qp), options);
  if (type == IBV_QPT_UD) request.to(side.new_ah(side.address_of(qp).gid), qp->qp_num);
  const int error = request.try_post(qp);
  say(what, ":", error != 0 ? error_name(error) : ibv_wc_status_str(side.completion(options.cq).status));
}

void try_sends(const Side& side) {
  const Buffer memory = side.buffer(4 * kPage);
  const Remote remote = memory.remote() + 512;
  const auto write = [&](std::vector<ibv_sge> sges) { return Request{IBV_WR_RDMA_WRITE, std::move(sges), remote}; };
  const auto add = [&](size_t offset, size_t bytes, Remote at) {
    return Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {memory.sge(offset, bytes)}, at};
  };
  const ibv_sge eight = memory.sge(0, 8);
  try_send(side, "4 SGEs", IBV_QPT_RC, write({4, eight}));
  try_send(side, "5 SGEs", IBV_QPT_RC, write({5, eight}));
  try_send(side, "64 inline", IBV_QPT_RC, write({memory.sge(0, 64)}).flags(IBV_SEND_INLINE | IBV_SEND_SIGNALED));
  try_send(side, "65 inline", IBV_QPT_RC, write({memory.sge(0, 65)}).flags(IBV_SEND_INLINE | IBV_SEND_SIGNALED));
  try_send(side, "bad lkey", IBV_QPT_RC, write({{eight.addr, 8, eight.lkey ^ 0x100000}}));
  try_send(side, "past the local region", IBV_QPT_RC, write({memory.sge(4 * kPage - 4, 8)}));
  try_send(side, "bad rkey", IBV_QPT_RC, Request{IBV_WR_RDMA_WRITE, {eight}, {remote.address, remote.rkey ^ 0x100000}});
  try_send(side, "atomic", IBV_QPT_RC, add(0, 8, remote));
  try_send(side, "atomic into 4 bytes", IBV_QPT_RC, add(0, 4, remote));
  try_send(side, "atomic into 16 bytes", IBV_QPT_RC, add(0, 16, remote));
  try_send(side, "atomic into an odd address", IBV_QPT_RC, add(1, 8, remote));
  try_send(side, "misaligned atomic", IBV_QPT_RC, add(0, 8, remote + 4));
  try_send(side, "READ on UC", IBV_QPT_UC, Request{IBV_WR_RDMA_READ, {eight}, remote});
  try_send(side, "WRITE on UD", IBV_QPT_UD, write({eight}));
  try_send(side, "datagram of the MTU", IBV_QPT_UD, Request{IBV_WR_SEND, {memory.sge(0, 1024)}});
  try_send(side, "longer datagram", IBV_QPT_UD, Request{IBV_WR_SEND, {memory.sge(0, 1025)}});
}

void try_queues(const Side& side) {
  const Buffer memory = side.buffer(kPage);
  const ibv_sge eight = memory.sge(0, 8);
  for (const uint32_t depth : {7, 8}) {
    const QpOptions options{.cap = {depth, depth, 2, 2, 0}, .cq = side.new_cq()};
    ibv_qp* qp = side.new_qp(options);
    say_error("receive in RESET", try_receive(qp, {eight}));
    side.to_init(qp);
    say_error("3 receive SGEs", try_receive(qp, {3, eight}));
    int posted = 0;
    int error = 0;
    while ((error = try_receive(qp, {eight})) == 0) ++posted;
    say("receives in a queue of", depth, ":", posted, error_name(error));
    side.to_rtr(qp, side.address_of(qp));
    to_rts(qp);
    const auto [full, accepted] = post_chain(qp, {40, Request{IBV_WR_RDMA_WRITE, {eight}, memory.remote() + 64}});
    say("sends in a queue of", depth, ":", accepted, error_name(full));
  }
  ibv_qp* qp = side.new_qp({.cq = side.new_cq()});
  say_error("send in RESET", Request{IBV_WR_SEND, {eight}}.try_post(qp));
  qp = side.new_qp({.cq = side.new_cq()});
  side.to_init(qp);
  say_error("send in INIT", Request{IBV_WR_SEND, {eight}}.try_post(qp));
  qp = side.new_qp({.cq = side.new_cq()});
  side.connect(qp, side.address_of(qp));
  MUST(move_to(qp, IBV_QPS_ERR));
  say_error("send in ERR", Request{IBV_WR_SEND, {eight}}.try_post(qp));
  say_error("receive in ERR", try_receive(qp, {eight}));
}

}  // namespace
}  // namespace uroce::test

int main() {
  using namespace uroce::test;
  int status = 0;
  for (auto* part : {print_limits, try_qps, try_cqs_and_srqs, try_counts, try_memory_and_optional_verbs,
                     try_transitions, try_sends, try_queues}) {
    try {
      part(Side{Lines{{}}});
    } catch (const std::exception& error) {
      say("stopped:", error.what());
      status = 1;
    }
  }
  return status;
}
