// What a program may write into its rings by mistake, and the errors that it reads there.
#include "mlx5/ring_end.h"

namespace uroce::test {
namespace {

card::Wqe write_of(const RingEnd& end) {
  return end.wqe(MLX5_OPCODE_RDMA_WRITE).remote(end.remote.address, end.remote.rkey).data(end.local.sge(0, 8));
}

TEST(RingErrors, AMalformedEntryIsExplainedByItsIndexSegmentAndField) {
  struct Mistake {
    Service service;
    size_t offset;
    uint8_t flipped;
    uint8_t syndrome;
    const char* rule;
    const char* words;
  };
  using enum Service;
  constexpr uint8_t kBadOperation = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
  for (const Mistake& mistake : std::to_array<Mistake>({
           {kRc, 2, 0x40, kBadOperation, "ring-entry", "segment 0 (control): wqe_index is 65"},
           {kRc, 3, 0x70, kBadOperation, "send-opcode", "segment 0 (control): opcode is 0x78"},
           {kRc, 6, 0x01, kBadOperation, "ring-entry", "segment 0 (control): qpn is"},
           {kRc, 7, 0x03, kBadOperation, "ring-entry", "ds is 0"},
           {kRc, 7, 0x02, kBadOperation, "ring-entry", "ds is 1, and this RDMA_WRITE needs its remote address segment"},
           {kRc, 35, 0x08, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, "send-length", "segment 2 (data): byte_count is 0"},
           {kRc, 32, 0x81, kBadOperation, "ring-entry", "segment 2 (inline data): byte_count is 16777224"},
           {kDc, 45, 0xc0, kBadOperation, "gid-index", "segment 1 (address): "},
           {kUd, 0, 0, kBadOperation, "send-opcode", "a UD QP cannot do RDMA_WRITE"},
       })) {
    SCOPED_TRACE(mistake.words);
    run_ring_ends({mistake.service}, [&](RingEnd& end) {
      end.complete(card::Wqe{MLX5_OPCODE_NOP});
      Bytes entry = write_of(end).bytes(end.rings.qpn, end.rings.sent);
      entry.at(mistake.offset) ^= mistake.flipped;
      end.rings.write(entry);
      const uint16_t behind = end.rings.post(end.wqe(MLX5_OPCODE_SEND, 0, 0));
      const card::Cqe failed = end.next(MLX5_CQE_REQ_ERR, 1);
      EXPECT_EQ(std::pair(failed.syndrome(), failed.qpn()), std::pair(mistake.syndrome, end.qp->qp_num));
      EXPECT_EQ(end.next(MLX5_CQE_REQ_ERR, behind).syndrome(), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
      expect_said(mistake.rule,
                  {mistake.words, "in the send ring, entry 1 of QP", "in the ring that was asked for at"});
    });
  }
}

TEST(RingErrors, ADoorbellOrLinkThatMakesNoSenseFailsItsQueue) {
  run_ring_ends({}, [](RingEnd& end) {
    card::store_record(end.rings.dbrec[MLX5_SND_DBR], end.rings.sq.wqe_cnt + 1);
    end.expect_event(IBV_EVENT_QP_FATAL);
    end.expect_explained("ring-entry", "failed on its send ring");
  });
  run_ring_ends({}, [](RingEnd& end) {
    std::atomic_ref{end.rings.dbrec[MLX5_RCV_DBR]} = 0x0101'0000;
    end.expect_event(IBV_EVENT_QP_FATAL);
    end.expect_explained("ring-entry", "in network order");
  });
  run_ring_ends({}, [](RingEnd& end) {
    end.rings.write(end.wqe(MLX5_OPCODE_SEND).inline_data(Bytes(100)).bytes(end.rings.qpn, 0));
    card::store_record(end.rings.dbrec[MLX5_SND_DBR], 1);
    end.next(MLX5_CQE_REQ_ERR, 0);
    end.expect_explained("ring-entry", "count blocks of 64 bytes, not WQEs");
  });
  run_ring_ends({Service::kDc}, [](RingEnd& end) {
    end.srq.link(0).next_wqe_index = htobe16(64);
    end.offer(end.local.sge(0, 8));
    end.expect_event(IBV_EVENT_SRQ_ERR);
    end.expect_explained("ring-entry", "entry 0, segment 0 (link): next_wqe_index is 64");
  });
}

TEST(RingErrors, BothEndsReadTheirSyndromeAndStartAfreshAfterAReset) {
  const auto start_afresh = [](RingEnd& end) {
    MUST(move_to(end.qp, IBV_QPS_RESET));
    EXPECT_EQ(end.rings.dbrec[MLX5_SND_DBR] | end.rings.dbrec[MLX5_RCV_DBR], 0);
    end.rings.sent = end.rings.received = 0;
    end.meet();
    end.connect(end.qp, end.peer);
    end.meet();
  };
  run_ring_ends(
      {},
      [&](RingEnd& end) {
        end.meet();
        const uint16_t index = end.rings.post(end.wqe(MLX5_OPCODE_SEND).data(end.local.sge(0, 9)));
        EXPECT_EQ(end.next(MLX5_CQE_REQ_ERR, index).syndrome(), MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
        start_afresh(end);
        end.complete(end.wqe(MLX5_OPCODE_SEND).data(end.local.sge(0, 8)));
        const uint16_t stray =
            end.rings.post(end.wqe(MLX5_OPCODE_RDMA_READ).remote(1, end.remote.rkey).data(end.local.sge(0, 8)));
        EXPECT_EQ(end.next(MLX5_CQE_REQ_ERR, stray).syndrome(), MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
      },
      [&](RingEnd& end) {
        for (int count = 0; count < 2; ++count) end.offer(end.local.sge(0, 8));
        end.meet();
        EXPECT_EQ(end.next(MLX5_CQE_RESP_ERR, 0).syndrome(), MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR);
        EXPECT_EQ(end.next(MLX5_CQE_RESP_ERR, 1).syndrome(), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
        start_afresh(end);
        end.next(MLX5_CQE_RESP_SEND, end.offer(end.local.sge(0, 8)));
      });
}

TEST(RingChecks, AFaultHitsARequestFromARing) {
  run_configured({{"UROCE_FAULT", "completion:opcode=RDMA_WRITE,nth=2,status=RETRY_EXC_ERR"}},
                 {[](Side& side) {
                    RingEnd end{side, {}, 1};
                    end.complete(write_of(end));
                    EXPECT_EQ(end.next(MLX5_CQE_REQ_ERR, end.rings.post(write_of(end))).syndrome(),
                              MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);
                  },
                  [](Side& side) {
                    RingEnd{side, {}, 2};
                  }});
}

TEST(RingChecks, StrictSeesAMissingFence) {
  run_configured({{"UROCE_STRICT", "1"}},
                 {[](Side& side) {
                    RingEnd end{side, {}, 1};
                    for (const uint8_t fence : {int{MLX5_WQE_CTRL_FENCE}, 0}) {
                      const auto transfer = [&](uint8_t opcode, uint8_t flags) {
                        return end.wqe(opcode, 0, flags)
                            .remote(end.remote.address, end.remote.rkey)
                            .data(end.local.sge(opcode * 100, 64));
                      };
                      end.rings.write(transfer(MLX5_OPCODE_RDMA_READ, 0).bytes(end.rings.qpn, end.rings.sent));
                      end.complete(transfer(MLX5_OPCODE_RDMA_WRITE, MLX5_WQE_CTRL_CQ_UPDATE | fence));
                      EXPECT_EQ(explanations().find("[missing-fence]") != std::string::npos, fence == 0)
                          << explanations();
                    }
                  },
                  [](Side& side) {
                    RingEnd{side, {}, 2};
                  }});
}

}  // namespace
}  // namespace uroce::test
