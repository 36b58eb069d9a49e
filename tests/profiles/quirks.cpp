// What a profile says beyond its limits.
#include <climits>

#include "profiles/nics.h"

namespace uroce::test {
namespace {

TEST(Quirks, ConnectXRoundsItsQueuesInBlocks) {
  under("mlx5", [](Side& side) {
    const ibv_qp_cap cap = try_qp(side, {100, 100, 1, 3, 0}).cap;
    EXPECT_THAT((std::array{cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge, cap.max_inline_data}),
                testing::ElementsAre(128, 128, 1, 4, 60));
    EXPECT_EQ(side.new_cq(128)->cqe, 255);
    EXPECT_EQ(try_qp(side, {8192, 1, 1, 1, 0}).error, 0);
    EXPECT_EQ(try_qp(side, {8193, 1, 1, 1, 0}).error, EINVAL);
    expect_said("queue-capacity", {"counts blocks of 64 bytes", "8192 fit"});
  });
}

TEST(Quirks, OmniPathChecksLocalMemoryAtThePost) {
  under("hfi1", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    ibv_qp* qp = connected_to_itself(side);
    const auto post = [&](ibv_wr_opcode opcode, std::vector<ibv_sge> sges) {
      return Request{opcode, std::move(sges), memory.remote() + 64}.try_post(qp);
    };
    EXPECT_EQ(post(IBV_WR_RDMA_WRITE, {{memory.address(), 8, memory.mr->lkey ^ 0x1000}}), EINVAL);
    expect_said("send-local-key", {"names no region"});
    EXPECT_EQ(post(IBV_WR_RDMA_WRITE, {memory.sge(kPage - 1, 2)}), EINVAL);
    expect_said("send-local-range", {"end 1 bytes past it"});
    EXPECT_EQ(post(IBV_WR_ATOMIC_FETCH_AND_ADD, {memory.sge(0, 4), memory.sge(8, 4)}), EINVAL);
    EXPECT_EQ(post(IBV_WR_ATOMIC_FETCH_AND_ADD, {memory.sge(4, 8)}), EINVAL);
    expect_said("atomic-buffer", {"its first SGE is 4 bytes"});
    memory.word(64) = 7;
    EXPECT_EQ(post(IBV_WR_ATOMIC_FETCH_AND_ADD, {memory.sge(0, 16)}), 0);
    side.expect_completion();
    EXPECT_EQ(memory.word(0), 7U);
    ibv_qp* datagrams = connected_to_itself(side, {.type = IBV_QPT_UD});
    Request oversized{IBV_WR_SEND, {memory.sge(0, kPage), memory.sge(0, 1)}};
    EXPECT_EQ(oversized.to(side.new_ah(side.address_of(qp).gid), 1).try_post(datagrams), EINVAL);
  });
}

TEST(Quirks, ARefusalCanMoveToTheCompletionAndKeepsItsPlace) {
  under("generic", "rules.send-sge-limit=LOC_LEN_ERR", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    ibv_qp* qp = connected_to_itself(side);
    const auto write = [&](size_t sges) {
      return Request{IBV_WR_RDMA_WRITE, {sges, memory.sge(0, 1)}, memory.remote() + 64}.id(sges);
    };
    EXPECT_EQ(post_chain(qp, {write(4), write(5).flags(0), write(1)}).first, 0);
    side.expect_completion(IBV_WC_SUCCESS, 4);
    side.expect_completion(IBV_WC_LOC_LEN_ERR, 5);
    side.expect_completion(IBV_WC_WR_FLUSH_ERR, 1);
    expect_said("send-sge-limit", {"completes with LOC_LEN_ERR"});
  });
}

TEST(Quirks, ManaIgnoresTheInlineFlagAndLacksSomeVerbs) {
  under("mana", [](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    ibv_qp_attr attr{};
    ibv_qp_init_attr init{};
    EXPECT_EQ(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init), EOPNOTSUPP);
    EXPECT_EQ(ibv_resize_cq(side.cq, 5), EOPNOTSUPP);
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, &attr, 8, IBV_ACCESS_ON_DEMAND)), EOPNOTSUPP);
    EXPECT_EQ(Request{IBV_WR_SEND_WITH_INV}.try_post(qp), EINVAL);
    Request{IBV_WR_SEND, {{reinterpret_cast<uintptr_t>(&attr), 8, 0}}}.flags(IBV_SEND_INLINE).post(qp);
    side.expect_completion(IBV_WC_LOC_PROT_ERR);
  });
}

TEST(Quirks, EachFigureOfTheFirmwareIsEnforced) {
  const auto expect_largest = [](const char* stated, uint32_t ibv_qp_cap::*field, uint32_t largest) {
    under("mana", stated, [=](Side& side) {
      ibv_qp_cap cap{1, 1, 1, 1, 0};
      cap.*field = largest;
      EXPECT_EQ(try_qp(side, cap).error, 0) << stated;
      ++(cap.*field);
      EXPECT_EQ(try_qp(side, cap).error, EINVAL) << stated;
    });
  };
  expect_largest("max_requester_sq_size=51200", &ibv_qp_cap::max_send_wr, 100);
  expect_largest("max_requester_rq_size=25600", &ibv_qp_cap::max_recv_wr, 100);
  expect_largest("max_responder_rq_size=2560", &ibv_qp_cap::max_recv_wr, 10);
  expect_largest("max_send_wqe_size=128", &ibv_qp_cap::max_send_sge, 6);
  expect_largest("max_send_wqe_size=128", &ibv_qp_cap::max_inline_data, 96);
  expect_largest("max_recv_wqe_size=64", &ibv_qp_cap::max_recv_sge, 3);
  for (const char* stated : {"max_sq_id=1,max_cq_id=1", "max_rq_id=1,max_cq_id=1"}) {
    under("mana", stated, [](Side& side) {
      EXPECT_EQ(std::pair(side.limits.max_qp, side.limits.max_cq), std::pair(2, 2));
      for (const int error : {0, 0, ENOMEM}) EXPECT_EQ(try_qp(side, {}).error, error);
      for (const int error : {0, ENOMEM})
        EXPECT_EQ(refusal(ibv_create_cq(side.context, 1, nullptr, nullptr, 0)), error);
    });
  }
  under("mana", "max_responder_sq_size=1024,max_mr=0xffffffff,max_qp_init_rd_atom=0x80000000", [](Side& side) {
    EXPECT_EQ(side.limits.max_mr, INT_MAX);
    EXPECT_EQ(side.limits.max_qp_init_rd_atom, INT_MAX);
    EXPECT_EQ(side.limits.max_qp_rd_atom, 2);
    ibv_qp* qp = side.new_qp();
    EXPECT_EQ(try_rtr(side, qp, side.path_to(side.address_of(qp).gid), 0, 3), EINVAL);
  });
}

TEST(Quirks, AFailedCapabilityQueryLeavesTheDriversDefaults) {
  run_processes({[](const Lines&) {
    setenv("UROCE_PROFILE", "mana", 1);
    setenv("UROCE_FAULT", "caps-query", 1);
    ibv_context* context = MUST(ibv_open_device(*MUST(ibv_get_device_list(nullptr))));
    ibv_device_attr limits{};
    MUST(ibv_query_device(context, &limits));
    EXPECT_THAT((std::array{limits.max_qp_wr, limits.max_cqe, limits.max_mr}),
                testing::ElementsAre(256, 256, 0xffffff));
    EXPECT_EQ(refusal(ibv_create_cq(context, 256, nullptr, nullptr, 0)), 0);
    EXPECT_EQ(refusal(ibv_create_cq(context, 257, nullptr, nullptr, 0)), EINVAL);
    expect_said("caps-query", {"injected", "driver's defaults", "max_qp_wr is 256"});
  }});
}

TEST(Quirks, AtomicCapFollowsFromTheHardware) {
  for (const auto& [stated, cap] : {std::pair{"atomic_scope=global", IBV_ATOMIC_GLOB},
                                    {"atomic_sizes=[4,8]", IBV_ATOMIC_HCA},
                                    {"atomic_sizes=[4]", IBV_ATOMIC_NONE},
                                    {"atomic_operations=ATOMIC_CMP_AND_SWP", IBV_ATOMIC_NONE},
                                    {"atomic_byte_order=big-endian", IBV_ATOMIC_NONE}}) {
    under("mlx5", stated, [cap = cap](Side& side) {
      EXPECT_EQ(side.limits.atomic_cap, cap);
      const Buffer memory = side.buffer(64);
      ibv_qp* qp = connected_to_itself(side, {.rights = cap == IBV_ATOMIC_NONE ? kReadWrite : kAllRights});
      EXPECT_EQ(Request(IBV_WR_ATOMIC_CMP_AND_SWP, {memory.sge(0, 8)}, memory.remote()).try_post(qp),
                cap == IBV_ATOMIC_NONE ? EOPNOTSUPP : 0);
    });
  }
}

TEST(Quirks, TheSrqLimitEventMayNotExist) {
  for (const bool exists : {true, false}) {
    under("qedr", exists ? "" : "srq_limit_event=false", [=](Side& side) {
      ibv_srq* srq = side.new_srq(4);
      ibv_srq_attr attr{.srq_limit = 2};
      EXPECT_EQ(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR), EINVAL);
      for (int i = 0; i < 2; ++i) receive(srq, {});
      MUST(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
      Request{IBV_WR_SEND}.flags(0).post(connected_to_itself(side, {.srq = srq}));
      side.expect_completion();
      if (exists) side.expect_event(IBV_EVENT_SRQ_LIMIT_REACHED);
      side.expect_no_event();
    });
  }
}

TEST(Quirks, AnInfiniBandDatagramNamesItsLidAndCanBeAnswered) {
  if (is_on_wire()) GTEST_SKIP() << "RoCE packets always have a GRH and never a LID";
  under("mlx5-ib", "phys_port_cnt=2", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    ibv_qp* first = connected_to_itself(side, {.type = IBV_QPT_UD});
    side.port = 2;
    ibv_qp* second = connected_to_itself(side, {.type = IBV_QPT_UD});
    ibv_ah_attr path{.dlid = port_of(side).lid, .sl = 3, .port_num = 2};
    for (ibv_qp* qp : {first, second}) receive(qp, {memory.sge(512, 512)});
    Request{IBV_WR_SEND, {memory.sge(0, 8)}}
        .to(MUST(ibv_create_ah(side.pd, &path)), first->qp_num)
        .flags(0)
        .post(second);
    ibv_wc wc = side.expect_completion();
    EXPECT_THAT((std::array<unsigned, 4>{wc.wc_flags, wc.slid, wc.sl, wc.byte_len}), testing::ElementsAre(0, 2, 3, 48));
    Request{IBV_WR_SEND}.to(MUST(ibv_create_ah_from_wc(side.pd, &wc, nullptr, 1)), wc.src_qp).flags(0).post(first);
    EXPECT_EQ(side.expect_completion().qp_num, second->qp_num);
  });
}

TEST_P(EachNic, ItsOwnGidAndTheLoopbackAddressBothConnect) {
  under(GetParam().name, [](Side& side) {
    const ibv_gid loopback{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1}};
    if (std::string_view{GetParam().name} == "rxe") side.gid_index = 1;
    for (const ibv_gid& gid : {side.address_of(side.new_qp()).gid, loopback}) {
      ibv_qp* qp = side.new_qp();
      side.connect(qp, {gid, qp->qp_num, QpOptions{}.psn});
      Request{IBV_WR_RDMA_WRITE}.post(qp);
      side.expect_completion();
    }
  });
}

}  // namespace
}  // namespace uroce::test
