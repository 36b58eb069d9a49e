// Traffic through the rings.
#include "mlx5/ring_end.h"

namespace uroce::test {
namespace {

class Rings : public testing::TestWithParam<Service> {};
class RingsReliable : public Rings {};
const auto kServiceName = [](const auto& info) {
  return std::array{"Rc", "Ud", "Dc"}.at(static_cast<size_t>(info.param));
};
INSTANTIATE_TEST_SUITE_P(, Rings, testing::Values(Service::kRc, Service::kUd, Service::kDc), kServiceName);
INSTANTIATE_TEST_SUITE_P(, RingsReliable, testing::Values(Service::kRc, Service::kDc), kServiceName);

// The QP was made for one SGE and no inline data, which the card does not hold an entry to.
TEST_P(Rings, SendsOfEveryShapeWrapAroundBothRings) {
  static constexpr uint32_t kMessages = 150;
  const auto inline_bytes = [](uint32_t message) { return message * 37 % 700; };
  const auto pointed_bytes = [](uint32_t message) { return message % 3 * 100; };
  for (const uint16_t cqe_bytes : {64, 128}) {
    run_ring_ends(
        {GetParam(), cqe_bytes, 15},
        [&](RingEnd& end) {
          for (uint32_t message = 0; message < kMessages; ++message) {
            card::Wqe wqe =
                end.wqe(MLX5_OPCODE_SEND_IMM, message).inline_data(end.local.copy(0, inline_bytes(message)));
            for (uint32_t at = 0; at < pointed_bytes(message); at += 100)
              wqe.data(end.local.sge(inline_bytes(message) + at, 100));
            end.meet();
            EXPECT_EQ(be32toh(end.complete(wqe).sop_drop_qpn), uint32_t{MLX5_OPCODE_SEND_IMM} << 24 | end.qp->qp_num);
          }
        },
        [&](RingEnd& end) {
          Bytes sent = pattern(1, RingEnd::kBytes);
          for (uint32_t message = 0; message < kMessages; ++message) {
            const size_t length = inline_bytes(message) + pointed_bytes(message);
            std::ranges::fill(end.local.bytes.first(2000), 0);
            const uint16_t index = end.offer(end.local.sge(0, 2000));
            end.meet();
            const card::Cqe cqe = end.next(MLX5_CQE_RESP_SEND_IMM, index);
            if (end.service == Service::kDc) end.srq.give_back(index);
            ASSERT_EQ(std::pair(be32toh(cqe.imm_inval_pkey), be32toh(cqe.byte_cnt)),
                      std::pair(message, uint32_t(end.header_bytes() + length)));
            ASSERT_TRUE(
                holds(end.local.bytes.subspan(end.header_bytes(), length), {sent.data(), sent.data() + length}));
            if (end.service == Service::kUd) {
              ASSERT_EQ(be32toh(cqe.flags_rqpn) & 0x30ff'ffff, 1 << 28 | end.peer.qpn);
            }
          }
        });
  }
}

TEST_P(RingsReliable, WritesReadsAndAtomics) {
  run_ring_ends(
      {GetParam()},
      [](RingEnd& end) {
        const auto at = [&](uint8_t opcode, uint64_t offset) {
          return end.wqe(opcode, 7).remote(end.remote.address + offset, end.remote.rkey);
        };
        const Bytes theirs = pattern(2, RingEnd::kBytes);
        EXPECT_EQ(be32toh(end.complete(at(MLX5_OPCODE_RDMA_READ, 20'000).data(end.local.sge(30'000, 9000))).byte_cnt),
                  9000);
        EXPECT_TRUE(holds(end.local.bytes.subspan(30'000, 9000), {&theirs[20'000], &theirs[29'000]}));

        const uint64_t word = 40'000 + -end.remote.address % 8;
        const size_t result = 40'000 + -end.local.address() % 8;
        const uint64_t ten = 10;
        end.complete(at(MLX5_OPCODE_RDMA_WRITE, word).inline_data({reinterpret_cast<const uint8_t*>(&ten), 8}));
        end.complete(at(MLX5_OPCODE_ATOMIC_FA, word).operands(5, 0).data(end.local.sge(result, 8)));
        EXPECT_EQ(end.local.word(result), 10);
        for (const uint64_t found : {15, 99}) {
          end.complete(at(MLX5_OPCODE_ATOMIC_CS, word).operands(99, 15).data(end.local.sge(result, 8)));
          EXPECT_EQ(end.local.word(result), found);
        }
        end.complete(end.wqe(MLX5_OPCODE_NOP));
        end.complete(at(MLX5_OPCODE_RDMA_WRITE_IMM, 0).data(end.local.sge(0, 5000)).data(end.local.sge(5000, 5000)));
      },
      [](RingEnd& end) {
        const card::Cqe cqe = end.next(MLX5_CQE_RESP_WR_IMM, end.offer(end.local.sge(50'000, 8)));
        EXPECT_EQ(std::pair(be32toh(cqe.imm_inval_pkey), be32toh(cqe.byte_cnt)), std::pair(7U, 10'000U));
        const Bytes sent = pattern(1, RingEnd::kBytes);
        EXPECT_TRUE(holds(end.local.bytes.first(10'000), {sent.data(), &sent[10'000]}));
      });
}

// Its engine thread has been idle, and so looks only seldom.
TEST_P(Rings, AReceiveCountsFromTheStoreToItsDoorbell) {
  run_ring_ends(
      {.service = GetParam(), .rnr_retries = 0},
      [](RingEnd& end) {
        const card::Wqe wqe = end.wqe(MLX5_OPCODE_SEND).data(end.local.sge(0, 8));
        for (int round = 0; round < 3; ++round) {
          while (!end.has_news()) end.complete(end.wqe(MLX5_OPCODE_NOP));
          end.hear<char>();
          end.complete(wqe);
        }
      },
      [](RingEnd& end) {
        for (int round = 0; round < 3; ++round) {
          std::this_thread::sleep_for(150ms);
          const uint16_t index = end.offer(end.local.sge(0, 100));
          end.tell('r');
          end.next(MLX5_CQE_RESP_SEND, index);
        }
      });
}

TEST_P(RingsReliable, TheWholeRingMayHoldRequestsThatAskForNoCompletion) {
  run_ring_ends({GetParam()}, [](RingEnd& end) {
    const uint32_t blocks = end.service == Service::kRc ? 1 : 2;
    // RC's ring has room for more of these than a call could post.
    EXPECT_TRUE(end.service != Service::kRc || end.rings.sq.wqe_cnt > attributes_of(end.qp).cap.max_send_wr);
    const auto write = [&](uint8_t flags) {
      return end.wqe(MLX5_OPCODE_RDMA_WRITE, 0, flags)
          .remote(end.remote.address, end.remote.rkey)
          .data(end.local.sge(0, 8));
    };
    for (int lap = 0; lap < 3; ++lap) {
      for (uint32_t used = blocks; used < end.rings.sq.wqe_cnt; used += blocks)
        end.rings.write(write(0).bytes(end.rings.qpn, end.rings.sent));
      end.complete(write(MLX5_WQE_CTRL_CQ_UPDATE));
    }
    EXPECT_EQ(explanations().find("error["), std::string::npos) << explanations();
  });
}

TEST(RingsOfSrq, EntriesAreTakenInTheOrderOfTheirLinks) {
  run_ring_ends(
      {Service::kDc},
      [](RingEnd& end) {
        for (uint32_t message = 0; message < 4; ++message)
          end.complete(end.wqe(MLX5_OPCODE_SEND).data(end.local.sge(0, 1 + message)));
      },
      [](RingEnd& end) {
        EXPECT_EQ(std::tuple(end.srq.head, end.srq.tail, end.srq.stride), std::tuple(0, 63, 32));
        const std::array<uint16_t, 5> order{0, 40, 7, 22, 1};
        for (size_t place = 0; place < 4; ++place)
          end.srq.link(order.at(place)).next_wqe_index = htobe16(order.at(place + 1));
        for (size_t place = 0; place < 4; ++place) end.offer(end.local.sge(8 * place, 8));
        for (uint32_t place = 0; place < 4; ++place)
          EXPECT_EQ(be32toh(end.next(MLX5_CQE_RESP_SEND, order.at(place)).byte_cnt), 1 + place);
      });
}

TEST(RingsOfCq, AStoreArmsItForOneEvent) {
  run_ring_ends(
      {},
      [](RingEnd& end) {
        for (const uint8_t solicited : {0, 0, 0, int{MLX5_WQE_CTRL_SOLICITED}}) {
          end.meet();
          end.complete(end.wqe(MLX5_OPCODE_SEND, 0, MLX5_WQE_CTRL_CQ_UPDATE | solicited));
        }
      },
      [](RingEnd& end) {
        const auto expect_event = [&](bool is_due) {
          ASSERT_EQ(is_readable(end.channel->fd, is_due ? kPatience : kQuietTime), is_due);
          ibv_cq* named = nullptr;
          void* context = nullptr;
          if (is_due) MUST(ibv_get_cq_event(end.channel, &named, &context));
          EXPECT_EQ(named, is_due ? end.cq : nullptr);
        };
        for (int count = 0; count < 4; ++count) end.offer(end.local.sge(0, 8));
        end.completions.arm();
        expect_event(false);
        end.meet();
        expect_event(true);
        end.completions.arm();  // With that completion unread.
        expect_event(true);
        end.next(MLX5_CQE_RESP_SEND, 0);
        end.meet();
        end.next(MLX5_CQE_RESP_SEND, 1);
        expect_event(false);
        end.completions.arm(true);
        end.meet();
        end.next(MLX5_CQE_RESP_SEND, 2);
        expect_event(false);
        end.meet();
        expect_event(true);
      });
}

TEST(RingsOfCq, AReaderThatKeepsItsCountToItselfSleepsAfterArmingByACall) {
  run_ring_ends({.cq_flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN}, [](RingEnd& end) {
    for (int round = 0; round < 3; ++round) {
      MUST(ibv_req_notify_cq(end.cq, 0));
      EXPECT_FALSE(is_readable(end.channel->fd, kQuietTime));
      end.rings.post(card::Wqe{MLX5_OPCODE_NOP});
      ASSERT_TRUE(is_readable(end.channel->fd, kPatience));
      ibv_cq* named = nullptr;
      void* context = nullptr;
      MUST(ibv_get_cq_event(end.channel, &named, &context));
      EXPECT_TRUE(end.completions.poll(false));
    }
  });
}

TEST(RingsOfCq, AnOverrunIsFatalUnlessItIsIgnored) {
  for (const uint32_t flags : {0U, uint32_t{IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN}}) {
    run_ring_ends({.cqes = 3, .cq_flags = flags}, [&](RingEnd& end) {
      for (int count = 0; count < (flags != 0 ? 20 : 4); ++count) {
        end.rings.post(end.wqe(MLX5_OPCODE_NOP));
        ASSERT_TRUE(eventually([&] { return end.completions.poll(false).has_value(); }));
      }
      if (flags != 0) return end.expect_no_event();
      end.rings.post(end.wqe(MLX5_OPCODE_NOP));
      end.expect_event(IBV_EVENT_CQ_ERR);
      end.expect_explained("cq-overflow", "doorbell record");
    });
  }
}

// UCX ends so. A card has read the datagram long before the kernel takes the key away.
TEST(RingsAndVerbs, ADatagramLeavesBeforeTheDeregistrationThatFollowsItsDoorbell) {
  run_ring_ends(
      {Service::kUd},
      [](RingEnd& end) {
        ibv_mr* region = must(ibv_reg_mr(end.pd, end.local.bytes.data(), 64, 0), "ibv_reg_mr");
        end.meet();
        const uint16_t index = end.rings.post(end.wqe(MLX5_OPCODE_SEND).data({end.local.address(), 64, region->lkey}));
        MUST(ibv_dereg_mr(region));
        end.next(MLX5_CQE_REQ, index);
      },
      [](RingEnd& end) {
        const uint16_t index = end.offer(end.local.sge(0, 200));
        end.meet();
        end.next(MLX5_CQE_RESP_SEND, index);
      });
}

TEST(RingsAndVerbs, EitherMayPostAndEitherMayPoll) {
  static constexpr uint64_t kWideId = 0x1234'5678'9abc;
  run_ring_ends(
      {},
      [](RingEnd& end) {
        for (int count = 0; count < 3; ++count) Request{IBV_WR_SEND, {end.local.sge(0, 8)}}.id(kWideId).post(end.qp);
        end.expect_completion(IBV_WC_SUCCESS, kWideId);
        MUST(ibv_resize_cq(end.cq, 1000));
        for (int count = 0; count < 2; ++count) end.expect_completion(IBV_WC_SUCCESS, kWideId);
        EXPECT_EQ(card::ring_of(end.cq).value().cqe_cnt, 1024);
        MUST(ibv_destroy_qp(end.qp));
        MUST(ibv_destroy_cq(end.cq));
      },
      [](RingEnd& end) {
        for (int count = 0; count < 3; ++count) receive(end.qp, {end.local.sge(0, 8)}, kWideId);
        for (uint16_t index = 0; index < 3; ++index) end.next(MLX5_CQE_RESP_SEND, index);
      });
}

}  // namespace
}  // namespace uroce::test
