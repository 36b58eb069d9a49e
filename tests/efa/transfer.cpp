// What SRD and UD deliver, and how their completions describe it.
#include <sys/mman.h>

#include <random>
#include <set>

#include "efa/endpoint.h"

namespace uroce::test {
namespace {

constexpr uint32_t kLargestSend = 8928;

Bytes part_of(uint64_t seed, size_t offset, size_t length) {
  const Bytes whole = pattern(seed, offset + length);
  return {whole.begin() + static_cast<ptrdiff_t>(offset), whole.end()};
}

ON_EACH_PATH(Transfer);

TEST_P(Transfer, ASendOfEachSizeArrivesWithNoSpareBytes) {
  static constexpr std::array kSizes{0U, 1U, 32U, 1012U, 4096U, 4097U, kLargestSend};
  run_endpoints(
      {GetParam()},
      [](Endpoint& end) {
        for (const uint32_t size : kSizes) {
          end.post({.opcode = IBV_WR_SEND_WITH_IMM,
                    .sges = size <= 32 ? std::vector{end.local.sge(0, size)}
                                       : std::vector{end.local.sge(0, 7), end.local.sge(7, size - 7)},
                    .id = 5,
                    .immediate = 0x01020300 + size,
                    .is_inline = size == 32});
          const Completion sent = end.expect_next();
          EXPECT_EQ(std::pair(sent.id, sent.opcode), std::pair(uint64_t{5}, IBV_WC_SEND));
        }
      },
      [](Endpoint& end) {
        for (const uint32_t size : kSizes) {
          end.local.put(0, Bytes(kLargestSend));
          end.post_receive({end.local.sge(0, 100), end.local.sge(100, kLargestSend - 100)}, 9);
          const Completion got = end.expect_next();
          EXPECT_EQ(std::tuple(got.id, got.opcode, got.length, got.immediate),
                    std::tuple(9, IBV_WC_RECV, size, 0x01020300 + size));
          EXPECT_EQ(std::tuple(got.source_qpn, got.ah, got.source_gid),
                    std::tuple(end.peer.qpn, end.ah_number(), std::nullopt));
          EXPECT_TRUE(holds(end.local.bytes.first(size), pattern(1, size)));
        }
      });
}

TEST_P(Transfer, AStrangersSendBringsItsGid) {
  run_endpoints(
      {GetParam()}, {.path = GetParam(), .has_ah = false},
      [](Endpoint& end) {
        end.post({});
        end.expect_next();
      },
      [](Endpoint& end) {
        end.post_receive({end.local.sge(0, 8)});
        const Completion got = end.expect_next();
        EXPECT_EQ(got.ah, 0xffff);
        EXPECT_EQ(got.source_gid, Bytes(end.peer.gid.raw, end.peer.gid.raw + 16));
      });
}

TEST_P(Transfer, ReadsAndWritesNeedNothingOfTheTarget) {
  static constexpr size_t kLength = 300'001;
  run_endpoints(
      {GetParam()},
      [](Endpoint& end) {
        end.post({IBV_WR_RDMA_WRITE, {end.local.sge(0, kLength)}, end.remote + 3});
        EXPECT_EQ(end.expect_next().opcode, IBV_WC_RDMA_WRITE);
        end.post({IBV_WR_RDMA_READ, {end.local.sge(1, kLength)}, end.remote + 500'000});
        EXPECT_EQ(end.expect_next().opcode, IBV_WC_SEND);
        EXPECT_TRUE(holds(end.local.bytes.subspan(1, kLength), part_of(2, 500'000, kLength)));
        end.meet();
      },
      [](Endpoint& end) {
        end.meet();
        EXPECT_TRUE(holds(end.local.bytes.subspan(3, kLength), pattern(1, kLength)));
        EXPECT_EQ(end.local.copy(3 + kLength, 8), part_of(2, 3 + kLength, 8));
      });
}

TEST_P(Transfer, AWriteWithImmediateTakesAReceiveUnlessItIsUnsolicited) {
  static constexpr uint32_t kLength = 200'000;
  for (const bool is_unsolicited : {false, true}) {
    run_endpoints(
        {.path = GetParam(), .flags = static_cast<uint16_t>(is_unsolicited ? efadv::kQpUnsolicitedWriteRecv : 0)},
        [](Endpoint& end) {
          end.post({.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                    .sges = {end.local.sge(0, kLength)},
                    .remote = end.remote,
                    .immediate = 77});
          end.expect_next();
          end.post({});
          end.expect_next();
        },
        [&](Endpoint& end) {
          for (const uint16_t id : {1, 2}) end.post_receive({end.local.sge(kLength + id * 8, 8)}, id);
          const Completion got = end.expect_next();
          EXPECT_EQ(std::tuple(got.opcode, got.length, got.immediate),
                    std::tuple(IBV_WC_RECV_RDMA_WITH_IMM, kLength, 77));
          EXPECT_EQ(std::pair(got.is_unsolicited, got.id), std::pair(is_unsolicited, is_unsolicited ? 0UL : 1UL));
          EXPECT_TRUE(holds(end.local.bytes.first(kLength), pattern(1, kLength)));
          EXPECT_EQ(end.expect_next().id, is_unsolicited ? 1 : 2);
        });
  }
}

TEST_P(Transfer, AWideEntryCarriesAnInlineWrite) {
  run_endpoints(
      {.path = GetParam(), .flags = efadv::kQpInlineWrite},
      [](Endpoint& end) {
        end.post(
            {.opcode = IBV_WR_RDMA_WRITE, .sges = {end.local.sge(0, 32)}, .remote = end.remote, .is_inline = true});
        end.local.put(0, Bytes(32));
        end.expect_next();
        end.meet();
      },
      [](Endpoint& end) {
        end.meet();
        EXPECT_TRUE(holds(end.local.bytes.first(32), pattern(1, 32)));
      });
}

constexpr uint32_t kWindow = 16;
constexpr uint32_t kLane = 9000;

uint32_t size_of_message(uint32_t number) {
  return 1 + std::minstd_rand{number + 1}() % (number % 4 == 0 ? kLargestSend : 64);
}

// Sends numbered messages with kWindow outstanding. Each is taken from where its number says.
void send_stream(Endpoint& end, uint32_t count) {
  std::set<uint64_t> outstanding;
  for (uint32_t posted = 0; posted < count || !outstanding.empty();) {
    for (; posted < count && outstanding.size() < kWindow; ++posted) {
      outstanding.insert(static_cast<uint16_t>(posted));
      end.post({.opcode = IBV_WR_SEND_WITH_IMM,
                .sges = {end.local.sge(posted, size_of_message(posted))},
                .id = static_cast<uint16_t>(posted),
                .immediate = posted});
    }
    ASSERT_EQ(outstanding.erase(end.expect_next().id), 1);
  }
}

// Gives their numbers, as they came.
std::vector<uint32_t> receive_stream(Endpoint& end, uint32_t count) {
  const Bytes source = pattern(1, count + kLargestSend);
  std::vector<uint32_t> numbers;
  for (uint16_t lane = 0; lane < kWindow; ++lane) end.post_receive({end.local.sge(size_t{lane} * kLane, kLane)}, lane);
  while (numbers.size() < count && !testing::Test::HasFailure()) {
    const Completion got = end.expect_next();
    const auto start = source.begin() + numbers.emplace_back(got.immediate.value_or(0));
    EXPECT_TRUE(
        holds(end.local.bytes.subspan(got.id * kLane, got.length), {start, start + size_of_message(numbers.back())}));
    end.post_receive({end.local.sge(got.id * kLane, kLane)}, got.id);
  }
  return numbers;
}

TEST_P(Transfer, AStreamArrivesOnceAndOutOfOrder) {
  static constexpr uint32_t kCount = 2000;
  run_endpoints(
      {.path = GetParam(), .depth = kWindow}, [](Endpoint& end) { send_stream(end, kCount); },
      [](Endpoint& end) {
        const std::vector numbers = receive_stream(end, kCount);
        EXPECT_EQ(std::set(numbers.begin(), numbers.end()).size(), kCount);
        EXPECT_FALSE(std::ranges::is_sorted(numbers));
        EXPECT_FALSE(end.poll());
      });
}

TEST_P(Transfer, ASleeperIsWokenForEachMessage) {
  static constexpr int kRounds = 20;
  const auto sleep_until_next = [](Endpoint& end) {
    end.arm();
    while (!end.poll()) {
      ASSERT_TRUE(is_readable(end.channel->fd, kPatience));
      ibv_cq* cq = nullptr;
      void* cq_context = nullptr;
      // libfabric reads the descriptor itself when it uses the rings.
      MUST(end.options.path == Path::kCalls ? ibv_get_cq_event(end.channel, &cq, &cq_context)
                                            : static_cast<int>(read(end.channel->fd, &cq, 8) != 8));
      EXPECT_EQ(cq, ibv_cq_ex_to_cq(end.completions));
      end.arm();
    }
  };
  run_endpoints(
      {.path = GetParam(), .has_channel = true},
      [&](Endpoint& end) {
        for (int round = 0; round < kRounds; ++round) {
          end.meet();
          end.post({});
          sleep_until_next(end);
        }
      },
      [&](Endpoint& end) {
        for (int round = 0; round < kRounds; ++round) {
          end.post_receive({end.local.sge(0, 8)});
          end.meet();
          sleep_until_next(end);
        }
      });
}

ON_EACH_PATH(Datagrams);

TEST_P(Datagrams, ArriveBehindFortySpareBytesOrNotAtAll) {
  run_endpoints(
      {.path = GetParam(), .type = IBV_QPT_UD},
      [](Endpoint& end) {
        end.post({.sges = {end.local.sge(0, 5)}, .qpn = end.peer.qpn ^ 1});
        end.expect_next();
        end.meet();
        end.post({.sges = {end.local.sge(0, 4000)}});
        end.expect_next();
      },
      [](Endpoint& end) {
        end.post_receive({end.local.sge(0, 5000)});
        end.meet();
        EXPECT_EQ(end.expect_next().length, kGrhBytes + 4000);
        EXPECT_TRUE(holds(end.local.bytes.subspan(kGrhBytes, 4000), pattern(1, 4000)));
      });
}

// With a receive ready for each, and no poll between the posts.
std::array<uint32_t, 48> order_of_a_burst(const char* seed, const char* settings) {
  auto& order = shared_with_children<std::array<uint32_t, 48>>();
  setenv("UROCE_SEED", seed, 1);
  setenv("UROCE_SET", settings, 1);
  run_endpoints(
      {},
      [&](Endpoint& end) {
        end.meet();
        end.post({IBV_WR_RDMA_WRITE, {}, end.remote});  // First contact takes its own time.
        end.expect_next();
        for (uint32_t number = 0; number < order.size(); ++number)
          end.post({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = number});
        for (size_t left = order.size(); left > 0; --left) end.expect_next();
      },
      [&](Endpoint& end) {
        for (size_t left = order.size(); left > 0; --left) end.post_receive({end.local.sge(0, 8)});
        end.meet();
        for (uint32_t& number : order) number = end.expect_next().immediate.value_or(0);
      });
  unsetenv("UROCE_SEED");
  unsetenv("UROCE_SET");
  return order;
}

TEST(Order, FollowsTheSeedAndTheProfile) {
  EXPECT_TRUE(std::ranges::is_sorted(order_of_a_burst("1", "reorder_one_in=0")));
  const auto first = order_of_a_burst("1", "reorder_one_in=4");
  EXPECT_FALSE(std::ranges::is_sorted(first));
  EXPECT_NE(order_of_a_burst("2", "reorder_one_in=4"), first);
  // A sender that loses its core for a millisecond sends what it was holding, so one try may differ.
  EXPECT_TRUE(eventually([&] { return order_of_a_burst("1", "reorder_one_in=4") == first; }));
}

}  // namespace
}  // namespace uroce::test
