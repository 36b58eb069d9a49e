// DC through calls.
#include "mlx5/dc.h"

namespace uroce::test {
namespace {

constexpr size_t kDcBytes = 1 << 18;

struct DcTarget {
  explicit DcTarget(const Side& side, unsigned rights = kAllRights)
      : srq(side.new_srq(256)),
        qp(new_dct(side, {.srq = srq, .rights = rights})),
        memory(side.buffer(kDcBytes)),
        address{side.address_of(qp).gid, qp->qp_num, memory.remote()} {
    std::ranges::fill(memory.bytes, 0);
  }

  ibv_srq* srq;
  ibv_qp* qp;
  Buffer memory;
  DcAddress address;
};

struct DcPeer : DcAddress {
  DcPeer(const Side& side, const DcAddress& address) : DcAddress(address), ah(side.new_ah(gid)) {}

  // An atomic adds 1.
  void post(ibv_qp* dci, uint64_t wr_id, ibv_wr_opcode opcode, const ibv_sge& sge, uint64_t offset = 0) const {
    MUST(try_build(dci, wr_id, [&](ibv_qp_ex* qp, mlx5dv_qp_ex* vendor) {
      if (opcode == IBV_WR_SEND) ibv_wr_send(qp);
      if (opcode == IBV_WR_RDMA_WRITE) ibv_wr_rdma_write(qp, memory.rkey, memory.address + offset);
      if (opcode == IBV_WR_RDMA_READ) ibv_wr_rdma_read(qp, memory.rkey, memory.address + offset);
      if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) ibv_wr_atomic_fetch_add(qp, memory.rkey, memory.address + offset, 1);
      mlx5dv_wr_set_dc_addr_stream(vendor, ah, dctn, key, stream);
      ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
    }));
  }

  ibv_ah* ah;
  uint64_t key = kDcKey;
  uint16_t stream = 0;
};

Buffer filled(const Side& side) {
  const Buffer buffer = side.buffer(kDcBytes);
  buffer.put(0, pattern(1, kDcBytes));
  return buffer;
}

void serve_as_target(Side& side) {
  const DcTarget target{side};
  side.tell(target.address);
}

// Between hosts, one target is reached by packets and the other is not.
TEST(Dc, OneQueueTakesTurnsBetweenTargetsAndCompletesInOrder) {
  constexpr uint32_t kRounds = 12;
  constexpr uint32_t kBytes = 5000;
  const auto check_target = [&](const Side& side, const DcTarget& target, ibv_cq* cq) {
    for (uint32_t round = 0; round < kRounds; ++round) {
      const ibv_wc wc = side.completion(cq);
      EXPECT_EQ(std::tuple(wc.status, wc.wr_id, wc.byte_len, wc.qp_num),
                std::tuple(IBV_WC_SUCCESS, round, kBytes, target.qp->qp_num));
    }
    EXPECT_TRUE(holds(target.memory.bytes.first(2 * kRounds * kBytes), pattern(1, 2 * kRounds * kBytes)));
  };
  const auto post_receives = [](const DcTarget& target) {
    for (uint32_t round = 0; round < kRounds; ++round)
      receive(target.srq, {target.memory.sge((2 * round + 1) * kBytes, kBytes)}, round);
  };
  run_sides({[&](Side& side) {
               Side own = side;
               own.cq = side.new_cq();
               const DcTarget near{own};
               post_receives(near);
               const std::array peers{DcPeer{side, side.hear<DcAddress>()}, DcPeer{side, near.address}};
               ibv_qp* dci = new_dci(side);
               const Buffer local = filled(side);
               uint64_t posted = 0;
               for (uint32_t offset = 0; offset < 2 * kRounds * kBytes; offset += 2 * kBytes) {
                 for (const DcPeer& peer : peers) {
                   peer.post(dci, posted++, IBV_WR_RDMA_WRITE, local.sge(offset, kBytes), offset);
                   peer.post(dci, posted++, IBV_WR_SEND, local.sge(offset + kBytes, kBytes));
                 }
               }
               for (uint64_t id = 0; id < posted; ++id) side.expect_completion(IBV_WC_SUCCESS, id);
               check_target(side, near, own.cq);
               const Buffer back = side.buffer(kDcBytes);
               peers[0].post(dci, 0, IBV_WR_RDMA_READ, back.sge(0, 2 * kRounds * kBytes));
               side.expect_completion();
               EXPECT_TRUE(holds(back.bytes.first(2 * kRounds * kBytes), pattern(1, 2 * kRounds * kBytes)));
             },
             [&](Side& side) {
               const DcTarget target{side};
               post_receives(target);
               side.tell(target.address);
               check_target(side, target, side.cq);
             }});
}

TEST(Dc, EachAtomicOfManyInitiatorsIsCarriedOutOnce) {
  run_sides({[](Side& side) {
               constexpr size_t kEach = 24;
               const std::array peers{DcPeer{side, side.hear<DcAddress>()}, DcPeer{side, side.hear<DcAddress>()}};
               const std::array dcis{new_dci(side), new_dci(side), new_dci(side)};
               const Buffer found = side.buffer(kPage);
               const size_t start = -found.address() % 8;
               size_t posted = 0;
               for (ibv_qp* dci : dcis) {
                 for (size_t turn = 0; turn < kEach; ++turn, ++posted) {
                   const DcPeer& peer = peers.at(turn % 2);
                   peer.post(dci, posted, IBV_WR_ATOMIC_FETCH_AND_ADD, found.sge(start + 8 * posted, 8),
                             -peer.memory.address % 8);
                 }
               }
               std::multiset<uint64_t> values;
               while (values.size() < posted) values.insert(found.word(start + 8 * side.expect_completion().wr_id));
               for (uint64_t value = 0; value < posted / 2; ++value) EXPECT_EQ(values.count(value), 2) << value;
             },
             [](Side& side) {
               serve_as_target(side);
               serve_as_target(side);
             }});
}

TEST(DcErrors, ABadRequestFailsItsInitiatorAndLeavesTheTargetAlive) {
  run_sides({[](Side& side) {
               const DcPeer peer{side, side.hear<DcAddress>()};
               const Buffer local = filled(side);
               ibv_qp* dci = new_dci(side);
               const auto expect_failure = [&](const DcPeer& to, ibv_wr_opcode opcode, uint64_t offset,
                                               ibv_wc_status status) {
                 to.post(dci, 1, opcode, local.sge(0, 3000), offset);
                 peer.post(dci, 2, IBV_WR_RDMA_WRITE, local.sge(0, 8), 8000);
                 side.expect_completion(status, 1);
                 side.expect_completion(IBV_WC_WR_FLUSH_ERR, 2);
                 EXPECT_EQ(state_of(dci), IBV_QPS_ERR);
                 MUST(move_to(dci, IBV_QPS_RESET));
                 start_dci(side, dci);
               };
               DcPeer stranger = peer;
               ++stranger.key;
               expect_failure(stranger, IBV_WR_RDMA_WRITE, 0, IBV_WC_REM_ACCESS_ERR);
               side.expect_refusal_explained("dc-key");
               expect_failure(stranger, IBV_WR_RDMA_READ, 0, IBV_WC_REM_ACCESS_ERR);
               expect_failure(peer, IBV_WR_RDMA_WRITE, kDcBytes - 2999, IBV_WC_REM_ACCESS_ERR);
               expect_failure(peer, IBV_WR_SEND, 0, IBV_WC_REM_INV_REQ_ERR);
               peer.post(dci, 3, IBV_WR_SEND, local.sge(0, 8));
               side.expect_completion(IBV_WC_SUCCESS, 3);
             },
             [](Side& side) {
               const DcTarget target{side};
               receive(target.srq, {target.memory.sge(0, 8)}, 1);
               receive(target.srq, {target.memory.sge(0, 8)}, 2);
               side.tell(target.address);
               side.expect_completion(IBV_WC_LOC_LEN_ERR, 1);
               side.expect_completion(IBV_WC_SUCCESS, 2);
               EXPECT_EQ(state_of(target.qp), IBV_QPS_RTR);
               EXPECT_TRUE(holds(target.memory.bytes.subspan(8), Bytes(kDcBytes - 8)));
               side.expect_no_event();
             }});
}

TEST(DcErrors, AnEmptySrqIsWaitedForAndADestroyedTargetIsSilent) {
  run_sides({[](Side& side) {
               const DcPeer peer{side, side.hear<DcAddress>()};
               const Buffer local = filled(side);
               peer.post(new_dci(side, {.rnr_retries = 0}), 1, IBV_WR_SEND, local.sge(0, 8));
               side.expect_completion(IBV_WC_RNR_RETRY_EXC_ERR, 1);
               ibv_qp* dci = new_dci(side, {.timeout = 10, .retries = 2});
               peer.post(dci, 2, IBV_WR_SEND, local.sge(0, 8));
               side.expect_no_completion();
               side.meet();
               side.expect_completion(IBV_WC_SUCCESS, 2);
               side.meet();
               side.meet();
               peer.post(dci, 3, IBV_WR_RDMA_WRITE, local.sge(0, 8));
               side.expect_completion(IBV_WC_RETRY_EXC_ERR, 3);
             },
             [](Side& side) {
               const DcTarget target{side};
               side.tell(target.address);
               side.meet();
               receive(target.srq, {target.memory.sge(0, 8)});
               side.expect_completion();
               side.meet();
               MUST(ibv_destroy_qp(target.qp));
               side.meet();
             }});
}

TEST(DcErrors, AStreamFailsAloneUntilItIsReset) {
  run_sides({[](Side& side) {
               DcPeer peer{side, side.hear<DcAddress>()};
               const Buffer local = filled(side);
               ibv_qp* dci = new_dci(side, {}, {{2, 1}});
               const auto write = [&](uint16_t stream, uint64_t offset = 0) {
                 peer.stream = stream;
                 peer.post(dci, stream, IBV_WR_RDMA_WRITE, local.sge(0, 8), offset);
               };
               write(1, kDcBytes);
               for (const uint16_t stream : {1, 2, 1, 3}) write(stream);
               side.expect_completion(IBV_WC_REM_ACCESS_ERR, 1);
               for (const uint16_t stream : {1, 2, 1, 3})
                 side.expect_completion(stream == 1 ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS, stream);
               EXPECT_THAT(explanations(), testing::HasSubstr("the stream's first error"));
               EXPECT_EQ(state_of(dci), IBV_QPS_RTS);
               EXPECT_EQ(mlx5dv_dci_stream_id_reset(dci, 2), EINVAL);
               side.expect_explained("dc-stream", "has not failed");
               MUST(mlx5dv_dci_stream_id_reset(dci, 1));
               write(1);
               side.expect_completion(IBV_WC_SUCCESS, 1);

               for (const uint16_t stream : {1, 2}) write(stream, kDcBytes);
               write(3);
               for (const uint16_t stream : {1, 2}) side.expect_completion(IBV_WC_REM_ACCESS_ERR, stream);
               side.expect_completion(IBV_WC_WR_FLUSH_ERR, 3);
               EXPECT_EQ(state_of(dci), IBV_QPS_ERR);
             },
             serve_as_target});
}

TEST(DcErrors, TheCallsAreCheckedAsOnTheCard) {
  alone([](Side& side) {
    const mlx5dv_qp_init_attr as_dct{.dc_init_attr = {MLX5DV_DCTYPE_DCT, {kDcKey}}};
    EXPECT_EQ(refusal(new_dc_qp(side, {}, as_dct)), EINVAL);
    side.expect_explained("bad-argument", "srq is NULL");
    ibv_qp* dct = must(new_dc_qp(side, {.srq = side.new_srq(4)}, as_dct), "creating a DCT");
    EXPECT_EQ(std::pair(dct->qp_type, dct->qp_num), std::pair(IBV_QPT_DRIVER, 0U));
    EXPECT_EQ(move_dc(dct, dc_attributes(side, {}), IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT), EINVAL);
    side.expect_explained("qp-attr-missing", "IBV_QP_ACCESS_FLAGS");
    EXPECT_EQ(move_to(DcTarget{side}.qp, IBV_QPS_ERR), EINVAL);

    ibv_qp* dci = new_dci(side);
    EXPECT_EQ(Request{IBV_WR_SEND}.try_post(dci), EINVAL);
    side.expect_explained("send-opcode", "mlx5dv_wr_set_dc_addr");
    EXPECT_EQ(try_build(dci, 1, [](ibv_qp_ex* qp, mlx5dv_qp_ex*) { ibv_wr_send(qp); }), EINVAL);
    side.expect_explained("send-ah", "names no target");
    EXPECT_EQ(try_qp(side, {1, 1, 1, 1, 0}, IBV_QPT_DRIVER).error, EOPNOTSUPP);
  });
}

}  // namespace
}  // namespace uroce::test
