// Mistakes from public bug reports: the outcome on that NIC, and what the explanation names.
// Too many SGEs, too much inline data, and sending in the wrong state are tried on every NIC in limits.cpp.
#include <fstream>

#include "profiles/nics.h"

namespace uroce::test {
namespace {

ibv_ah_attr by_lid(const Side& side) { return {.dlid = port_of(side).lid, .port_num = 1}; }

TEST(Mistakes, ALidWithoutAGrhWorksOnlyOnInfiniBand) {
  under("mlx5", [](Side& side) {
    ibv_qp* qp = side.new_qp();
    EXPECT_EQ(try_rtr(side, qp, by_lid(side)), EINVAL);
    EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
    expect_said("grh-required", {"ah_attr.is_global", "Ethernet", "indexes are 0, 1, 2, 3"});
  });
  under("mlx5-ib", [](Side& side) {
    ibv_qp* qp = side.new_qp();
    MUST(try_rtr(side, qp, by_lid(side)));
    to_rts(qp);
    Request{IBV_WR_RDMA_WRITE}.post(qp);
    side.expect_completion();
    EXPECT_EQ(port_of(side).flags, 0);
  });
}

TEST(Mistakes, ThePortDemandsAGrh) {
  under("mlx5-ib", "grh_required=true", [](Side& side) {
    EXPECT_EQ(port_of(side).flags, IBV_QPF_GRH_REQUIRED);
    EXPECT_EQ(try_rtr(side, side.new_qp(), by_lid(side)), EINVAL);
    expect_said("grh-required", {"IBV_QPF_GRH_REQUIRED"});
    connected_to_itself(side);
  });
}

TEST(Mistakes, TheLinkLocalGidDoesNotReachThePeer) {
  const ibv_gid elsewhere{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0xff, 0xfe, 0, 0, 9}};
  under("mlx5", [&](Side& side) {
    connected_to_itself(side);
    side.gid_index = 1;
    EXPECT_EQ(try_rtr(side, side.new_qp(), side.path_to(elsewhere)), ETIMEDOUT);
    expect_said("gid-unreachable", {"from GID 1 (fe80::", "GID 3 would work", "GID 2: ::ffff:127.0.0.1, RoCE v1",
                                    "GID 3: ::ffff:127.0.0.1, RoCE v2"});
  });
  under("generic", [&](Side& side) {
    side.gid_index = 0;
    EXPECT_EQ(try_rtr(side, side.new_qp(), side.path_to(elsewhere)), 0);
  });
}

TEST(Mistakes, TheGidTableHasHoles) {
  under("mlx5", "gid_table=[empty,empty,ipv4-v1,ipv4]", [](Side& side) {
    ibv_gid_entry entry{};
    EXPECT_EQ(ibv_query_gid_ex(side.context, 1, 0, &entry, 0), ENODATA);
    std::string type;
    EXPECT_FALSE(std::getline(std::ifstream{"/sys/class/infiniband/uroce0/ports/1/gid_attrs/types/1"}, type));
    std::getline(std::ifstream{"/sys/class/infiniband/uroce0/ports/1/gid_attrs/types/3"}, type);
    EXPECT_EQ(type, "RoCE v2");
    ibv_ah_attr path = side.path_to(side.address_of(connected_to_itself(side)).gid);
    path.grh.sgid_index = 0;
    EXPECT_EQ(try_rtr(side, side.new_qp(), path), ENODATA);
    expect_said("gid-index", {"GID 0 is empty", "indexes are 2, 3"});
  });
}

TEST(Mistakes, ASlotIsFreeOnlyOnceALaterCompletionIsPolled) {
  under("mlx5", [](Side& side) {
    ibv_qp* qp = connected_to_itself(side, {.cap = {8, 1, 1, 1, 0}});
    for (int i = 1; i <= 8; ++i) Request{IBV_WR_RDMA_WRITE}.flags(i % 4 == 0 ? IBV_SEND_SIGNALED : 0).post(qp);
    EXPECT_EQ(post_chain(qp, {Request{IBV_WR_RDMA_WRITE}}), std::pair(ENOMEM, size_t{0}));
    expect_said("send-queue-full", {"all 8 slots", "6 are unsignalled"});
    side.expect_completion();
    side.expect_completion();
    EXPECT_EQ(post_chain(qp, {9, Request{IBV_WR_RDMA_WRITE}.flags(0)}), std::pair(ENOMEM, size_t{8}));
    expect_said("send-queue-full", {"8 are unsignalled", "0 completions wait to be polled"});
  });
}

TEST(Mistakes, AcknowledgementsShareTheSendQueue) {
  under("mlx5", [](Side& side) {
    ibv_qp* qp = connected_to_itself(side, {.cap = {4, 4, 1, 1, 0}});
    receive(qp, {});
    const Request write{IBV_WR_RDMA_WRITE};
    EXPECT_EQ(post_chain(qp, {write, write, Request{IBV_WR_SEND}, write, write}), std::pair(ENOMEM, size_t{4}));
    expect_said("send-queue-full", {"3 RDMA_WRITE, 1 SEND"});
  });
}

TEST(Mistakes, MoreInlineDataThanAnE810Has) {
  under("irdma", [](Side& side) {
    EXPECT_EQ(try_qp(side, {1, 1, 1, 1, 220}).error, EINVAL);
    expect_said("queue-capacity", {"cap.max_inline_data is 220", "101"});
  });
}

TEST(Mistakes, OmniPathGrantsNoInlineData) {
  under("hfi1", [](Side& side) {
    const Created created = try_qp(side, {1, 1, 1, 1, 220});
    EXPECT_EQ(created.error, 0);
    EXPECT_EQ(created.cap.max_inline_data, 0U);
    expect_said("inline-not-granted", {"less than was asked", "was 220, and 0 was written back"});
  });
}

TEST(Mistakes, QedrHasFourSgesAndNoUd) {
  under("qedr", [](Side& side) {
    EXPECT_EQ(try_qp(side, {1, 1, 5, 1, 0}).error, EINVAL);
    expect_said("queue-capacity", {"cap.max_send_sge is 5, max_sge is 4"});
    EXPECT_EQ(try_qp(side, {1, 1, 1, 1, 0}, IBV_QPT_UD).error, EOPNOTSUPP);
    expect_said("unsupported", {"(UD); it has RC, XRC"});
  });
}

TEST(Mistakes, AUdReceiveNeedsFortyMoreBytes) {
  under("mlx5", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    ibv_qp* qp = connected_to_itself(side, {.type = IBV_QPT_UD});
    const QpOptions options{.type = IBV_QPT_UD, .cq = side.new_cq()};
    receive(qp, {memory.sge(512, 64)});
    Request{IBV_WR_SEND, {memory.sge(0, 64)}}
        .to(side.new_ah(side.address_of(qp).gid), qp->qp_num)
        .post(connected_to_itself(side, options));
    EXPECT_EQ(side.completion(options.cq).status, IBV_WC_SUCCESS);
    side.expect_completion(IBV_WC_LOC_LEN_ERR);
    expect_said("recv-too-short", {"104 bytes", "40 of them for the GRH", "holds 64"});
  });
}

TEST(Mistakes, AnIpv4HeaderIsInTheSecondHalfOfTheGrh) {
  under("mlx5", [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    ibv_qp* qp = connected_to_itself(side, {.type = IBV_QPT_UD});
    receive(qp, {memory.sge(512, 512)});
    Request{IBV_WR_SEND, {memory.sge(0, 64)}}.to(side.new_ah(side.address_of(qp).gid), qp->qp_num).flags(0).post(qp);
    EXPECT_EQ(side.expect_completion().byte_len, 104U);
    EXPECT_EQ(memory.bytes[512 + 20], 0x45);
  });
}

TEST(Mistakes, AnAtomicOnANicWithout) {
  for (const auto& [profile, error] : {std::pair{"mana", EINVAL}, {"cxgb4", -EINVAL}, {"mlx5", EOPNOTSUPP}}) {
    under(profile, "atomics=false", [error = error](Side& side) {
      const Buffer memory = side.buffer(kPage);
      ibv_qp* qp = connected_to_itself(side, {.rights = kReadWrite});
      EXPECT_EQ(Request(IBV_WR_ATOMIC_FETCH_AND_ADD, {memory.sge(0, 8)}, memory.remote()).try_post(qp), error);
      expect_said("send-opcode", {"ATOMIC_FETCH_AND_ADD", "atomic_cap is NONE"});
    });
  }
}

TEST(Mistakes, AnAtomicDrawsANak) {
  const auto add = [](const Side& side, const Remote& target) {
    ibv_qp* requester = side.new_qp();
    ibv_qp* responder = side.new_qp();
    side.connect(requester, side.address_of(responder));
    side.connect(responder, side.address_of(requester));
    return Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {side.buffer(8).sge(0, 8)}, target}.try_post(requester);
  };
  under("mlx5", [&](Side& side) {
    MUST(add(side, side.buffer(64, kReadWrite).remote()));
    side.expect_completion(IBV_WC_REM_ACCESS_ERR);
    side.expect_explained("key-right", "lacks IBV_ACCESS_REMOTE_ATOMIC");
    MUST(add(side, side.buffer(64).remote() + 4));
    side.expect_completion(IBV_WC_REM_INV_REQ_ERR);
    side.expect_explained("atomic-alignment", "not a multiple of 8");
  });
  under("rxe", [&](Side& side) {
    EXPECT_EQ(add(side, side.buffer(64).remote() + 4), EINVAL);
    expect_said("atomic-alignment", {"ibv_post_send returned EINVAL"});
  });
}

TEST(Mistakes, ARegionLargerThanTheLimit) {
  for (const auto& [profile, error] : {std::pair{"irdma", EINVAL}, {"qedr", 0}}) {
    under(profile, "max_mr_size=4096", [error = error](Side& side) {
      EXPECT_EQ(refusal(ibv_reg_mr(side.pd, map_pages(8192).data(), 4097, 0)), error);
      expect_said("region-size", {error == 0 ? "warning[" : "error[", "the length is 4097, max_mr_size is 4096"});
    });
  }
}

TEST(Mistakes, ImmediateDataOnIwarp) {
  under("cxgb4", [](Side& side) {
    EXPECT_EQ(side.context->device->transport_type, IBV_TRANSPORT_IWARP);
    EXPECT_EQ(Request{IBV_WR_SEND_WITH_IMM}.try_post(connected_to_itself(side)), -EINVAL);
    expect_said("send-opcode", {"returned -EINVAL", "SEND_WITH_IMM", "iWARP"});
  });
}

TEST(Mistakes, AnSrqOnANicWithout) {
  under("mana", [](Side& side) {
    ibv_srq_init_attr attr{nullptr, {1, 1}};
    EXPECT_EQ(refusal(ibv_create_srq(side.pd, &attr)), EOPNOTSUPP);
    expect_said("unsupported", {"max_srq is 0"});
  });
}

TEST(Mistakes, AnOversizedReceiveQueueBesideAnSrq) {
  const auto create = [](const Side& side) { return try_qp(side, {1, 1 << 20, 1, 1, 0}, IBV_QPT_RC, side.new_srq(1)); };
  under("generic", [&](Side& side) { EXPECT_EQ(create(side).error, 0); });
  under("mlx5", [&](Side& side) {
    EXPECT_EQ(create(side).error, EINVAL);
    expect_said("queue-capacity", {"cap.max_recv_wr is 1048576", "the manual says"});
  });
}

}  // namespace
}  // namespace uroce::test
