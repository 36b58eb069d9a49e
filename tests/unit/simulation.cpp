// Two QPs and a made-up clock, in all weathers.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "diag/options.h"
#include "unit/ends.h"

namespace uroce::roce {
namespace {

struct World : QuietEngine {
  World(uint64_t seed, Weather weather, ibv_qp_type type = IBV_QPT_RC)
      : network(seed, weather), a(engine, network, path, type), b(engine, network, path, type) {
    diag::configure({.quiet = true});
    std::mt19937_64 random{seed};
    for (const End* end : {&a, &b})
      std::generate_n(reinterpret_cast<uint64_t*>(end->memory.data()), end->memory.size() / 8, std::ref(random));
  }

  // False when nothing more can happen.
  bool step() {
    a.requester.run(network.now);
    const Instant arrival = network.in_flight.empty() ? kNever : network.in_flight.begin()->first;
    if (std::min(arrival, a.requester.deadline()) == kNever) return false;
    network.now = std::min(arrival, a.requester.deadline());
    if (network.now != arrival) return true;
    const Bytes bytes = std::move(network.in_flight.extract(network.in_flight.begin()).mapped());
    if (!proto::is_sealed({}, bytes)) return true;
    const proto::Packet packet = proto::parse(std::span{bytes}.first(bytes.size() - proto::kIcrcBytes)).value();
    if (!packet.info().is_request()) {
      a.requester.on_response(packet, network.now);
    } else if (engine::can_receive(b.qp.state)) {
      b.responder.on_request(packet);
      b.responder.end_batch();
      b.responder.send_ack();
    }
    return true;
  }
  void run_out(const std::function<void()>& each_step = [] {}) {
    for (int steps = 0; step(); each_step()) ASSERT_LT(++steps, 2'000'000);
  }

  Network network;
  Path path{CongestionWindow::kMost, {}};
  End a;
  End b;
};

TEST(Simulation, EachMessageArrivesOnceInOrderAndIntact) {
  const std::array<Weather, 6> weathers{
      {{0, 0, 0, 0}, {10, 0, 0, 0}, {0, 20, 0, 0}, {0, 0, 20, 0}, {0, 0, 0, 10}, {8, 8, 8, 8}}};
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    World world{seed, weathers.at(seed % weathers.size())};
    std::mt19937_64 random{seed};
    const uint64_t counter = *reinterpret_cast<uint64_t*>(world.b.memory.data());
    std::vector<std::pair<uint8_t, uint32_t>> posted{{}};  // By lane; the first lane is the atomics' target.
    std::vector<uint32_t> send_lanes;
    for (uint32_t lane = 1; lane < 120; ++lane) {
      const uint8_t opcode =
          std::array{IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}.at(random() % 4);
      posted.emplace_back(opcode, opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 1 + random() % kLongest);
      world.a.post(lane, opcode, posted.back().second, world.b.key);
      if (opcode == IBV_WR_SEND) send_lanes.push_back(lane);
    }
    size_t offered = 0;  // Receives come late, so that the receiver is often not ready.
    world.run_out([&] {
      if (offered < send_lanes.size() && random() % 40 == 0) world.b.post_receive(send_lanes[offered++]);
    });

    const auto sent = world.a.completions();
    const auto received = world.b.completions();
    ASSERT_EQ(sent.size(), posted.size() - 1);
    uint64_t additions = 0;
    for (size_t lane = 1; lane < posted.size(); ++lane) {
      ASSERT_EQ(std::pair(sent[lane - 1].wr_id, sent[lane - 1].status), std::pair(lane, IBV_WC_SUCCESS));
      const auto [opcode, size] = posted[lane];
      if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        EXPECT_EQ(*reinterpret_cast<uint64_t*>(world.a.lane(lane, 8).data()), counter + additions++);
      } else {
        EXPECT_TRUE(std::ranges::equal(world.a.lane(lane, size), world.b.lane(lane, size))) << lane;
      }
    }
    EXPECT_EQ(*reinterpret_cast<uint64_t*>(world.b.memory.data()), counter + additions);
    ASSERT_EQ(received.size(), send_lanes.size());
    for (const ibv_wc& wc : received)
      EXPECT_EQ(std::pair(wc.status, wc.byte_len), std::pair(IBV_WC_SUCCESS, posted[wc.wr_id].second));
  }
}

TEST(Simulation, ALinkThatDiesFailsTheOldestRequestAfterItsRetriesAndFlushesTheRest) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    World world{seed, {}};
    for (uint32_t lane = 0; lane < 100; ++lane) world.a.post(lane, IBV_WR_RDMA_WRITE, kLongest, world.b.key);
    world.run_out([&] { world.network.weather.loss = world.network.sent > 300 + 50 * seed ? 100 : 0; });
    const auto sent = world.a.completions();
    ASSERT_EQ(sent.size(), 100U);
    const auto failed = std::ranges::find_if(sent, [](const ibv_wc& wc) { return wc.status != IBV_WC_SUCCESS; });
    ASSERT_NE(failed, sent.end());
    EXPECT_EQ(failed->status, IBV_WC_RETRY_EXC_ERR);
    EXPECT_TRUE(std::all_of(failed + 1, sent.end(), [](const ibv_wc& wc) { return wc.status == IBV_WC_WR_FLUSH_ERR; }));
    EXPECT_TRUE(
        std::ranges::equal(world.a.lane(0, failed->wr_id * kLongest), world.b.lane(0, failed->wr_id * kLongest)));
    EXPECT_EQ(std::chrono::floor<std::chrono::milliseconds>(world.network.now.time_since_epoch()) / 67ms, 8);
  }
}

TEST(Simulation, UcDeliversWholeMessagesOrNone) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    World world{seed, {3, 0, 2, 2}, IBV_QPT_UC};
    for (uint32_t lane = 0; lane < 100; ++lane) {
      world.a.post(lane, IBV_WR_SEND, 1000 + lane, 0);
      world.b.post_receive(lane);
    }
    world.run_out();
    EXPECT_EQ(world.a.completions().size(), 100U);
    const auto received = world.b.completions();
    EXPECT_TRUE(received.size() > 40 && received.size() < 100) << received.size();
    for (const ibv_wc& wc : received)
      EXPECT_TRUE(
          std::ranges::equal(world.b.lane(wc.wr_id, wc.byte_len), world.a.lane(wc.byte_len - 1000, wc.byte_len)));
  }
}

TEST(Simulation, ACongestionNoticeHalvesWhatIsInFlight) {
  World world{0, {}};
  for (uint32_t lane = 0; lane < kDepth; ++lane) world.a.post(lane, IBV_WR_RDMA_WRITE, kLongest, world.b.key);
  world.step();
  EXPECT_EQ(world.network.sent, CongestionWindow::kFirst);
  while (world.path.window() < CongestionWindow::kMost) world.step();
  world.path.on_congestion_notice(world.network.now);
  world.path.on_congestion_notice(world.network.now);  // The same congestion.
  for (const Instant later = world.network.now + 100us; world.network.now < later;) world.step();
  // A full window opens again in steps of at most its first size.
  const uint32_t in_flight = world.a.requester.next_psn().ahead_of(world.b.qp.shared.expected_psn);
  EXPECT_NEAR(world.path.window(), CongestionWindow::kMost / 2.0, 16);
  EXPECT_TRUE(in_flight <= world.path.window() && in_flight + CongestionWindow::kFirst >= world.path.window())
      << in_flight;
}

}  // namespace
}  // namespace uroce::roce
