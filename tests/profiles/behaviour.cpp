// Where a NIC's driver, or Linux for all of them, behaves in a way that no figure shows.
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <csignal>

#include "profiles/nics.h"

namespace uroce::test {
namespace {

std::array<ibv_qp*, 2> connected_pair(const Side& side, const QpOptions& first = {}, const QpOptions& second = {}) {
  const std::array ends{side.new_qp(first), side.new_qp(second)};
  side.connect(ends[0], side.address_of(ends[1]), first);
  side.connect(ends[1], side.address_of(ends[0]), second);
  return ends;
}

TEST(Behaviour, AnEmptyRegionRegistersIfItTouchesAPage) {
  for (const char* profile : {"generic", "mlx5", "rxe"}) {
    under(profile, [](Side& side) {
      const auto page = map_pages(kPage);
      EXPECT_EQ(refusal(ibv_reg_mr(side.pd, page.data(), 0, kReadWrite)), EINVAL);
      const Buffer empty = side.registered(page.subspan(100, 0), kReadWrite);
      ibv_qp* qp = connected_to_itself(side);
      for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
        Request{opcode, {empty.sge(0, 0)}, empty.remote()}.post(qp);
        side.expect_completion();
      }
      Request{IBV_WR_RDMA_WRITE, {side.buffer(1).sge(0, 1)}, empty.remote()}.post(connected_pair(side)[0]);
      side.expect_completion(IBV_WC_REM_ACCESS_ERR);
      EXPECT_EQ(ibv_dereg_mr(empty.mr), 0);
    });
  }
  under("erdma", [](Side& side) { EXPECT_EQ(refusal(ibv_reg_mr(side.pd, &map_pages(kPage)[100], 0, 0)), EINVAL); });
}

TEST(Behaviour, ConnectXFindsAWrongOpcodeOnlyInTheCompletionAndIgnoresAnAddressHandlesPd) {
  under("mlx5", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    const QpOptions options{.type = IBV_QPT_UD};
    ibv_qp* to = connected_to_itself(side, options);
    ibv_ah_attr path = side.path_to(side.address_of(to).gid);
    ibv_ah* foreign = MUST(ibv_create_ah(MUST(ibv_alloc_pd(side.context)), &path));
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP}) {
      Request{opcode, {memory.sge(0, 8)}}.to(foreign, to->qp_num).post(connected_to_itself(side, options));
      side.expect_completion(IBV_WC_LOC_QP_OP_ERR);
    }
    Request{IBV_WR_RDMA_READ}.post(connected_to_itself(side, {.type = IBV_QPT_UC}));
    side.expect_completion(IBV_WC_LOC_QP_OP_ERR);
    receive(to, {memory.sge(512, 512)});
    Request{IBV_WR_SEND, {memory.sge(0, 8)}}.to(foreign, to->qp_num).flags(0).post(to);
    EXPECT_EQ(side.expect_completion().byte_len, kGrhBytes + 8);
  });
}

TEST(Behaviour, ConnectXTakesAReadDepthOfZeroAsOne) {
  under("mlx5", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    memory.put(0, pattern(1, 64));
    const Request read{IBV_WR_RDMA_READ, {memory.sge(64, 64)}, memory.remote()};
    EXPECT_EQ(post_chain(connected_to_itself(side, {.read_depth = 0, .responder_depth = 1}), {read, read}).first, 0);
    side.expect_completion();
    side.expect_completion();
    EXPECT_EQ(memory.copy(64, 64), pattern(1, 64));
  });
}

TEST(Behaviour, SomeNicsTakeAReceiveInReset) {
  for (const char* profile : {"mlx5", "irdma", "bnxt_re"}) {
    under(profile, [](Side& side) {
      ibv_qp* qp = side.new_qp();
      receive(qp, {}, 7);
      side.connect(qp, side.address_of(qp));
      Request{IBV_WR_SEND}.flags(0).post(qp);
      side.expect_completion(IBV_WC_SUCCESS, 7);
    });
  }
}

TEST(Behaviour, ALongWriteWithImmediateAndABadKeyUsesNoReceive) {
  under("generic", [](Side& side) {
    const Buffer memory = side.buffer(5000);
    const QpOptions apart{.cq = side.new_cq()};
    const auto [requester, responder] = connected_pair(side, {}, apart);
    receive(responder, {});
    Request{IBV_WR_RDMA_WRITE_WITH_IMM, {memory.sge(0, 5000)}, {memory.address(), memory.mr->rkey ^ 0xa5a500}}.post(
        requester);
    side.expect_completion(IBV_WC_REM_ACCESS_ERR);
    side.expect_event(IBV_EVENT_QP_ACCESS_ERR);
    EXPECT_EQ(side.completion(apart.cq).status, IBV_WC_WR_FLUSH_ERR);
  });
}

TEST(Behaviour, AHandleMeansNothingToAnotherContext) {
  under("generic", [](Side& side) {
    ibv_context* other = MUST(ibv_open_device(side.context->device));
    const auto expect_refused = [&](auto* object, auto destroy) {
      object->context = other;
      EXPECT_EQ(destroy(object), ENOENT);
      object->context = side.context;
      EXPECT_EQ(destroy(object), 0);
    };
    expect_refused(MUST(ibv_alloc_pd(side.context)), ibv_dealloc_pd);
    expect_refused(side.new_cq(), ibv_destroy_cq);
    expect_refused(side.new_qp(), ibv_destroy_qp);
    expect_refused(side.buffer(8).mr, ibv_dereg_mr);
    expect_said("stale-object", {"which has no handle"});
  });
}

TEST(Behaviour, SomeWaysToArmAreRefused) {
  under("mana", [](Side& side) {
    EXPECT_EQ(ibv_req_notify_cq(side.cq, 1), -EOPNOTSUPP);
    expect_said("arm-solicited", {"solicited_only is set"});
    EXPECT_EQ(ibv_req_notify_cq(side.cq, 0), 0);
    EXPECT_EQ(port_of(side).active_mtu, IBV_MTU_1024);
    EXPECT_GE(side.new_cq(65536)->cqe, 65536);
  });
  under("ionic", [](Side& side) {
    EXPECT_EQ(ibv_req_notify_cq(side.cq, 0), -ENOENT);
    expect_said("arm-channel", {"NULL channel"});
    EXPECT_EQ(ibv_req_notify_cq(side.new_cq(1, MUST(ibv_create_comp_channel(side.context))), 1), 0);
  });
}

TEST(Behaviour, IonicRefusesToSolicitWithoutAReceive) {
  under("ionic", [](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    EXPECT_EQ(Request{IBV_WR_RDMA_WRITE}.flags(IBV_SEND_SOLICITED).try_post(qp), EINVAL);
    expect_said("send-solicited", {"RDMA_WRITE"});
    receive(qp, {});
    Request{IBV_WR_RDMA_WRITE_WITH_IMM}.flags(IBV_SEND_SOLICITED).post(qp);
    side.expect_completion();
  });
}

TEST(Behaviour, ChelsiosQueuesAndRegions) {
  under("cxgb4", [](Side& side) {
    ibv_srq_init_attr srq{nullptr, {5, 1}};
    ibv_srq* made = MUST(ibv_create_srq(side.pd, &srq));
    EXPECT_EQ(srq.attr.max_wr, 15U);
    EXPECT_EQ(ibv_query_srq(made, &srq.attr), EOPNOTSUPP);
    srq.attr = {5, 5};
    EXPECT_EQ(refusal(ibv_create_srq(side.pd, &srq)), E2BIG);
    EXPECT_EQ(try_qp(side, {1, 1, 1, 1, 0}).cap.max_send_wr, 7U);
    const size_t five_gib = size_t{5} << 30;
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, mmap(nullptr, five_gib, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                                 five_gib, 0)),
              0);
    EXPECT_EQ(Request{IBV_WR_RDMA_WRITE_WITH_IMM}.try_post(connected_to_itself(side)), -EINVAL);
  });
  under("cxgb4", "opcodes=[SEND,RDMA_WRITE,RDMA_WRITE_WITH_IMM,RDMA_READ]", [](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    receive(qp, {});
    Request{IBV_WR_RDMA_WRITE_WITH_IMM}.immediate(9).flags(0).post(qp);
    EXPECT_EQ(side.expect_completion().opcode, IBV_WC_RECV_RDMA_WITH_IMM);
  });
}

TEST(Behaviour, OnIwarpARequesterIsNotToldOfARemoteError) {
  under("cxgb4", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    for (const auto& [opcode, status] : {std::pair{IBV_WR_RDMA_WRITE, IBV_WC_SUCCESS},
                                         {IBV_WR_SEND, IBV_WC_SUCCESS},
                                         {IBV_WR_RDMA_READ, IBV_WC_WR_FLUSH_ERR}}) {
      ibv_qp* qp = connected_pair(side)[0];
      Request{opcode, {memory.sge(0, 8)}, memory.remote() + kPage}.post(qp);
      side.expect_completion(status);
      EXPECT_EQ(state_of(qp), IBV_QPS_ERR);
    }
    expect_said(is_on_wire() ? "remote-error" : "key-range", {"ended its iWARP connection"});
  });
}

int set_privileged_qkey(const Side& side) {
  ibv_qp_attr attr{.qkey = 0x8001'0000};
  return ibv_modify_qp(connected_to_itself(side, {.type = IBV_QPT_UD}), &attr, IBV_QP_QKEY);
}

void drop_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  const std::array<__user_cap_data_struct, 2> none{};
  MUST(static_cast<int>(syscall(SYS_capset, &header, none.data())));
}

// scripts/two-hosts gives these tests every capability.
TEST(Behaviour, APrivilegedQkeyNeedsCapNetRaw) {
  under("generic", [](Side& side) {
    EXPECT_EQ(set_privileged_qkey(side), 0);
    drop_capabilities();
    EXPECT_EQ(set_privileged_qkey(side), EPERM);
    expect_said("qkey-privileged", {"0x80010000", "CAP_NET_RAW"});
  });
  under("generic", "rules.qkey-privileged=ignore", [](Side& side) {
    drop_capabilities();
    EXPECT_EQ(set_privileged_qkey(side), 0);
  });
}

TEST(Behaviour, NoAddressIsResolvedForALinkLocalRoceV1Gid) {
  under("mlx5", [](Side& side) {
    side.gid_index = 0;
    ibv_qp* qp = side.new_qp();
    side.connect(qp, {{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xfe, 0, 0, 0x77}}, 0x4321, 0}, {.timeout = 8});
    Request{IBV_WR_SEND}.post(qp);
    side.expect_completion(IBV_WC_RETRY_EXC_ERR);
    expect_said("peer-address", {"8 tries", "fe80::ff:fe00:77", "source GID 0 (fe80::", "cannot be routed"});
  });
}

TEST(Behaviour, ARoceV1GidDoesNotConnectToAV2One) {
  under("mlx5", [](Side& side) {
    const std::array ends{side.new_qp(), side.new_qp()};
    for (const int end : {0, 1}) {
      side.gid_index = 2 + end;
      side.connect(ends[end], side.address_of(ends[1 - end]), {.timeout = 8, .retries = 1});
    }
    for (ibv_qp* qp : ends) {
      Request{IBV_WR_RDMA_WRITE}.post(qp);
      side.expect_completion(IBV_WC_RETRY_EXC_ERR);
    }
    expect_said("peer-address", {"source GID 2 is RoCE v1"});
  });
}

TEST(Behaviour, CountsAreTheHostsUntilTheirProcessEnds) {
  const auto fill = [](const Side& side) {
    int made = 0;
    while (try_qp(side, {}).error == 0) ++made;
    return made;
  };
  run_configured(
      {{"UROCE_PROFILE", "mlx5"}, {"UROCE_SET", "max_qp=64"}},
      {[&](Side& side) {
         const auto other = side.hear<pid_t>();
         EXPECT_EQ(fill(side), 16);
         expect_said("object-limit", {"64 are in use", "16 by this process, 48 by process " + std::to_string(other)});
         side.meet();
         side.meet();
         EXPECT_EQ(fill(side), 1);
         kill(other, SIGKILL);
         int more = 0;
         EXPECT_TRUE(eventually([&] { return (more += fill(side)) == 47; }));
       },
       [](Side& side) {
         ibv_qp* last = nullptr;
         for (int made = 0; made < 48; ++made) last = side.new_qp();
         side.tell(getpid());
         side.meet();
         MUST(ibv_destroy_qp(last));
         side.meet();
         side.await_end();
       }});
}

TEST(Behaviour, ReadDepthsComeOutOfOnePool) {
  under("generic", "max_res_rd_atom=20", [](Side& side) {
    ibv_qp* first = connected_to_itself(side, {.responder_depth = 16});
    const ibv_ah_attr path = side.path_to(side.address_of(first).gid);
    ibv_qp* second = side.new_qp();
    EXPECT_EQ(try_rtr(side, second, path, 0, 5), ENOMEM);
    expect_said("object-limit", {"max_res_rd_atom is 20, and 16 are in use"});
    EXPECT_EQ(state_of(second), IBV_QPS_INIT);
    MUST(move_to(first, IBV_QPS_RESET));
    EXPECT_EQ(try_rtr(side, second, path, 0, 20), 0);
  });
}

TEST(Behaviour, TheNicMustBeAbleToMapTheHostsPages) {
  under("generic", "page_size_cap=0x40200000", [](Side& side) {
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, map_pages(kPage).data(), kPage, 0)), EINVAL);
    expect_said("region-size", {"smallest page is 2097152"});
  });
}

TEST(Behaviour, OnDemandMemoryServesOnlyWhatTheQpTypeCanPageFor) {
  under("mlx5", [](Side& side) {
    const Buffer paged = side.buffer(kPage, kAllRights | IBV_ACCESS_ON_DEMAND);
    const Buffer pinned = side.buffer(kPage);
    const auto expect = [&](ibv_qp* qp, Request request, ibv_wc_status status) {
      request.post(qp);
      side.expect_completion(status);
    };
    const Request write{IBV_WR_RDMA_WRITE, {paged.sge(0, 8)}, pinned.remote()};
    expect(connected_to_itself(side), write, IBV_WC_SUCCESS);
    expect(connected_to_itself(side, {.type = IBV_QPT_UC}), write, IBV_WC_LOC_PROT_ERR);
    expect_said("on-demand-use", {"lack IBV_ODP_SUPPORT_WRITE"});
    expect(connected_pair(side)[0], Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {pinned.sge(0, 8)}, paged.remote()},
           IBV_WC_REM_ACCESS_ERR);
    ibv_qp* datagrams = connected_to_itself(side, {.type = IBV_QPT_UD});
    receive(datagrams, {paged.sge(0, 512)});
    const QpOptions apart{.type = IBV_QPT_UD, .cq = side.new_cq()};
    expect(connected_to_itself(side, apart),
           Request{IBV_WR_SEND, {paged.sge(512, 8)}}.to(side.new_ah(side.address_of(datagrams).gid), datagrams->qp_num),
           IBV_WC_LOC_PROT_ERR);
    EXPECT_EQ(side.completion(apart.cq).status, IBV_WC_SUCCESS);
  });
}

}  // namespace
}  // namespace uroce::test
