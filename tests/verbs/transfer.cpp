// SEND, WRITE and READ move exactly the bytes asked for.
#include <random>
#include <thread>

#include "support/side.h"

namespace uroce::test {
namespace {

class Transfer : public testing::TestWithParam<ibv_qp_type> {};
INSTANTIATE_TEST_SUITE_P(, Transfer, testing::Values(IBV_QPT_RC, IBV_QPT_UC),
                         [](const auto& type) { return type.param == IBV_QPT_RC ? "Rc" : "Uc"; });

// Around the sizes of a word, a packet and a page.
constexpr std::array<size_t, 14> kSizes{0, 1, 2, 3, 7, 8, 9, 511, 513, 1024, 1025, 4096, 4609, kLinkBytes - 3};

Bytes overlaid(Bytes base, size_t offset, const Bytes& data) {
  std::ranges::copy(data, base.data() + offset);
  return base;
}

TEST_P(Transfer, SendFillsOnlyItsBytes) {
  run_link(
      {.type = GetParam()},
      [](Link& link) {
        for (const size_t size : kSizes) {
          link.meet();
          Request{IBV_WR_SEND, {link.local.sge(0, size)}}.id(size).post(link.qp);
          const ibv_wc wc = link.expect_completion(IBV_WC_SUCCESS, size);
          EXPECT_EQ(wc.opcode, IBV_WC_SEND);
          EXPECT_EQ(wc.qp_num, link.qp->qp_num);
        }
      },
      [](Link& link) {
        for (const size_t size : kSizes) {
          link.local.put(0, pattern(2, kLinkBytes));
          receive(link.qp, {link.local.sge(3, kLinkBytes - 3)}, size);
          link.meet();
          const ibv_wc wc = link.expect_completion(IBV_WC_SUCCESS, size);
          EXPECT_EQ(wc.opcode, IBV_WC_RECV);
          EXPECT_EQ(wc.byte_len, size);
          EXPECT_EQ(wc.qp_num, link.qp->qp_num);
          EXPECT_EQ(wc.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV), 0U);
          EXPECT_TRUE(holds(link.local.bytes, overlaid(pattern(2, kLinkBytes), 3, pattern(1, size))));
        }
      });
}

TEST_P(Transfer, WriteWithImmediateFillsOnlyItsBytesAndUsesUpAReceive) {
  run_link(
      {.type = GetParam()},
      [](Link& link) {
        for (const size_t size : kSizes) {
          link.meet();
          Request{IBV_WR_RDMA_WRITE_WITH_IMM, {link.local.sge(0, size)}, link.remote + 3}.immediate(size + 1).post(
              link.qp);
          EXPECT_EQ(link.expect_completion().opcode, IBV_WC_RDMA_WRITE);
        }
      },
      [](Link& link) {
        for (const size_t size : kSizes) {
          link.local.put(0, pattern(2, kLinkBytes));
          receive(link.qp, {});
          link.meet();
          const ibv_wc wc = link.expect_completion();
          EXPECT_EQ(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
          EXPECT_EQ(wc.byte_len, size);
          EXPECT_NE(wc.wc_flags & IBV_WC_WITH_IMM, 0U);
          EXPECT_EQ(wc.imm_data, size + 1);
          EXPECT_TRUE(holds(link.local.bytes, overlaid(pattern(2, kLinkBytes), 3, pattern(1, size))));
        }
      });
}

TEST_P(Transfer, PlainWriteIsInPlaceBeforeALaterSendArrives) {
  run_link(
      {.type = GetParam()},
      [](Link& link) {
        link.meet();
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 9000)}, link.remote + 100}.flags(0).post(link.qp);
        Request{IBV_WR_SEND_WITH_IMM}.immediate(0xcafef00d).id(2).post(link.qp);
        link.expect_completion(IBV_WC_SUCCESS, 2);
      },
      [](Link& link) {
        receive(link.qp, {});
        link.meet();
        const ibv_wc wc = link.expect_completion();
        EXPECT_EQ(std::pair(wc.opcode, wc.imm_data), std::pair(IBV_WC_RECV, 0xcafef00dU));
        EXPECT_TRUE(holds(link.local.bytes, overlaid(pattern(2, kLinkBytes), 100, pattern(1, 9000))));
        link.expect_no_completion();
      });
}

TEST_P(Transfer, GathersAndScattersAndSkipsEmptySges) {
  const ibv_sge empty{0xdead, 0, 0xbad};
  run_link(
      {.type = GetParam()},
      [&](Link& link) {
        link.meet();
        Request{IBV_WR_SEND, {link.local.sge(0, 10), empty, link.local.sge(10, 5000), link.local.sge(5010, 90)}}.post(
            link.qp);
        link.expect_completion();
      },
      [&](Link& link) {
        receive(link.qp, {link.local.sge(9000, 3000), empty, link.local.sge(1, 2), link.local.sge(100, 4000)});
        link.meet();
        EXPECT_EQ(link.expect_completion().byte_len, 5100U);
        const Bytes sent = pattern(1, 5100);
        Bytes expected = overlaid(pattern(2, kLinkBytes), 9000, {sent.begin(), sent.begin() + 3000});
        expected = overlaid(expected, 1, {sent.begin() + 3000, sent.begin() + 3002});
        EXPECT_TRUE(holds(link.local.bytes, overlaid(expected, 100, {sent.begin() + 3002, sent.end()})));
      });
}

TEST(TransferRc, ReadScattersOnlyItsBytes) {
  run_link(
      {},
      [](Link& link) {
        for (const size_t size : kSizes) {
          link.local.put(0, pattern(1, kLinkBytes));
          Request{IBV_WR_RDMA_READ,
                  {link.local.sge(3, size / 2), link.local.sge(3 + size / 2, size - size / 2)},
                  link.remote}
              .post(link.qp);
          const ibv_wc wc = link.expect_completion();
          EXPECT_EQ(wc.opcode, IBV_WC_RDMA_READ);
          EXPECT_EQ(wc.byte_len, size);
          EXPECT_TRUE(holds(link.local.bytes, overlaid(pattern(1, kLinkBytes), 3, pattern(2, size))));
        }
      },
      passive);
}

TEST(TransferRc, InlineDataIsTakenAtThePostAndNeedsNoKey) {
  run_link(
      {},
      [](Link& link) {
        Bytes data = pattern(7, 64);
        const auto address = reinterpret_cast<uintptr_t>(data.data());
        Request{IBV_WR_SEND, {{address, 60, 0}, {address + 60, 4, 0}}}
            .flags(IBV_SEND_SIGNALED | IBV_SEND_INLINE)
            .post(link.qp);
        std::ranges::fill(data, 0);
        link.meet();
        link.expect_completion();
      },
      [](Link& link) {
        link.meet();  // No receive yet, so the send has to wait.
        receive(link.qp, {link.local.sge(0, 64)});
        link.expect_completion();
        EXPECT_EQ(link.local.copy(0, 64), pattern(7, 64));
      });
}

TEST(TransferRc, FenceMakesAWriteWaitForAnEarlierRead) {
  run_link(
      {},
      [](Link& link) {
        EXPECT_EQ(post_chain(link.qp, {Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8000)}, link.remote}.flags(0),
                                       Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8000)}, link.remote + 8000}.flags(
                                           IBV_SEND_SIGNALED | IBV_SEND_FENCE)})
                      .first,
                  0);
        link.expect_completion();
        link.meet();
      },
      [](Link& link) {
        link.meet();
        EXPECT_TRUE(holds(link.local.copy(8000, 8000), pattern(2, 8000)));
      });
}

TEST(TransferRc, EmptyRequestsWorkWithAnyKey) {
  run_link(
      {},
      [](Link& link) {
        for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
          Request{opcode, {{1, 0, 0xbad}}, {1, 0xbad}}.post(link.qp);
          link.expect_completion();
        }
      },
      passive);
}

TEST(TransferRc, OneSidedRequestsCompleteWhileTheTargetIsBlockedInRead) {
  run_link(
      {},
      [](Link& link) {
        std::this_thread::sleep_for(kQuietTime);
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8192)}, link.remote + 8}.post(link.qp);
        Request{IBV_WR_RDMA_READ, {link.local.sge(8192, 8192)}, link.remote + 8}.post(link.qp);
        Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {link.local.sge(16384, 8)}, link.remote}.operands(1).post(link.qp);
        for (int i = 0; i < 3; ++i) link.expect_completion();
        EXPECT_TRUE(holds(link.local.copy(8192, 8192), pattern(1, 8192)));
        EXPECT_EQ(link.local.copy(16384, 8), pattern(2, 8));
        link.tell('d');
      },
      [](Link& link) { link.hear<char>(); });
}

TEST(TransferRc, AProgramMayPollAWritesLastByte) {
  count_on_last_word();
  constexpr int kRounds = 200;
  const auto player = [](bool serves) {
    return [serves](Side& side) {
      constexpr size_t kSize = 9001;
      const Link link = link_up(side, {}, 0);
      link.local.bytes[kSize - 1] = 0;
      link.meet();
      for (int round = 1; round <= kRounds; ++round) {
        Bytes message = pattern(round, kSize);
        message.back() = round;
        for (const bool sending : {serves, !serves}) {
          if (sending) {
            link.local.put(kSize, message);
            Request{IBV_WR_RDMA_WRITE, {link.local.sge(kSize, kSize)}, link.remote}.post(link.qp);
            link.expect_completion();
          } else {
            ASSERT_TRUE(eventually([&] { return std::atomic_ref{link.local.bytes[kSize - 1]} == round; }));
            ASSERT_TRUE(holds(link.local.bytes.first(kSize), message));
          }
        }
      }
    };
  };
  run_sides({player(true), player(false)});
}

TEST(TransferRc, LargeMessagesAndAWrappingPsn) {
  constexpr size_t kSize = 6 << 20;
  const QpOptions options{.psn = 0xff'fffd};
  run_sides({[&](Side& side) {
               const Link link = link_up(side, options, 1, kSize);
               Request{IBV_WR_SEND, {link.local.sge(0, kSize)}}.post(link.qp);
               link.expect_completion();
               link.local.put(0, Bytes(kSize));
               Request{IBV_WR_RDMA_READ, {link.local.sge(0, kSize)}, link.remote}.post(link.qp);
               link.expect_completion();
               EXPECT_TRUE(holds(link.local.bytes, pattern(1, kSize)));
               EXPECT_EQ(attributes_of(link.qp).sq_psn, 2 * kSize / 1024 - 3);
             },
             [&](Side& side) {
               const Link link = link_up(side, options, 2, kSize);
               receive(link.qp, {link.local.sge(0, kSize)});
               link.expect_completion();
               EXPECT_TRUE(holds(link.local.bytes, pattern(1, kSize)));
             }});
}

TEST(TransferRc, TwoQpsOfOneProcessReachEachOther) {
  alone([](Side& side) {
    ibv_qp* a = side.new_qp();
    ibv_qp* b = side.new_qp();
    side.connect(a, side.address_of(b));
    side.connect(b, side.address_of(a));
    const Buffer from = side.buffer(kLinkBytes);
    const Buffer to = side.buffer(kLinkBytes);
    from.put(0, pattern(1, kLinkBytes));
    receive(b, {to.sge(8, kLinkBytes - 8)});
    Request{IBV_WR_SEND, {from.sge(0, kLinkBytes - 8)}}.flags(0).post(a);
    side.expect_completion();
    Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {from.sge(0, 8)}, to.remote()}.operands(5).post(a);
    side.expect_completion();
    EXPECT_EQ(to.word(0), 5U);
    EXPECT_TRUE(holds(to.bytes.subspan(8), pattern(1, kLinkBytes - 8)));
  });
}

// The requester keeps a model of the target's memory. Each READ and atomic must agree with it, and so must the end.
TEST(TransferRc, ASeededMixAgreesWithAModel) {
  constexpr size_t kTargetBytes = 64 << 10;
  constexpr size_t kLongest = 6000;
  constexpr size_t kBatch = 8;
  constexpr size_t kBatches = 150;
  const QpOptions options{.signal_all = true, .timeout = 12};
  run_sides(
      {[&](Side& side) {
         const Link link = link_up(side, options, 1, kBatch * kLongest);
         Bytes model = pattern(2, kTargetBytes);
         std::mt19937_64 random{42};
         for (size_t batch = 0; batch < kBatches; ++batch) {
           std::vector<Bytes> expected;
           for (size_t i = 0; i < kBatch; ++i) {
             // A READ that is replayed may see a later WRITE, so the requests of a batch keep to lanes of their own.
             const size_t offset = i * (kTargetBytes / kBatch) + random() % 256 * 8;
             const auto opcode =
                 i == 0 ? IBV_WR_SEND
                        : std::array{IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}.at(random() % 3);
             const size_t size = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 1 + random() % (kLongest - 1);
             const bool fetches = opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
             link.local.put(i * kLongest, pattern(batch * kBatch + i, size));
             expected.push_back(fetches ? Bytes{&model[offset], &model[offset] + size}
                                        : link.local.copy(i * kLongest, size));
             Request request{opcode, {link.local.sge(i * kLongest, size)}, link.remote + offset};
             if (opcode == IBV_WR_RDMA_WRITE) std::ranges::copy(expected.back(), &model[offset]);
             if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
               *reinterpret_cast<uint64_t*>(&model[offset]) += request.operands(random()).wr().wr.atomic.compare_add;
             request.id(i).post(link.qp);
           }
           for (size_t i = 0; i < kBatch; ++i) {
             link.expect_completion(IBV_WC_SUCCESS, i);
             ASSERT_TRUE(holds(link.local.copy(i * kLongest, expected[i].size()), expected[i]))
                 << "batch " << batch << ", request " << i;
           }
         }
         link.tell(std::hash<std::string>{}({model.begin(), model.end()}));
       },
       [&](Side& side) {
         const Link link = link_up(side, options, 2, kTargetBytes);
         const Buffer inbox = link.buffer(kLongest);
         for (size_t batch = 0; batch < kBatches; ++batch) {
           receive(link.qp, {inbox.sge(0, kLongest)});
           const uint32_t size = link.expect_completion().byte_len;
           ASSERT_TRUE(holds(inbox.copy(0, size), pattern(batch * kBatch, size)));
         }
         const auto digest = link.hear<size_t>();
         EXPECT_EQ(std::hash<std::string>{}({link.local.bytes.begin(), link.local.bytes.end()}), digest);
       }});
}

}  // namespace
}  // namespace uroce::test
