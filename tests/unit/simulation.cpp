// Two QPs, a made-up clock, and a seeded network that loses, repeats, reorders, corrupts and delays.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "nic/completion_queue.h"
#include "roce/requester.h"
#include "roce/responder.h"
#include "wire/icrc.h"

namespace uroce::roce {
namespace {

using namespace std::chrono_literals;
using Bytes = std::vector<std::byte>;

constexpr PdId kPd{1};
constexpr uint32_t kRights =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
constexpr uint32_t kDepth = 256;
constexpr uint32_t kLongest = 3000;

// Percentages.
struct Weather {
  unsigned loss, duplication, reordering, corruption;
};

class Network final : public PacketSink {
 public:
  Network(uint64_t seed, Weather conditions) : weather(conditions), random_(seed) {}

  std::byte* begin(const nic::Route& /*route*/, const wire::Packet& packet, size_t payload_bytes) noexcept override {
    staged_.resize(wire::packet_bytes(packet.info(), payload_bytes));
    return wire::encode(packet, payload_bytes, staged_.data());
  }
  void send() noexcept override {
    ++sent;
    wire::seal({}, staged_);
    if (happens(weather.corruption)) staged_[random_() % staged_.size()] ^= std::byte{0x10};
    for (int copies = (happens(weather.loss) ? 0 : 1) + (happens(weather.duplication) ? 1 : 0); copies > 0; --copies) {
      in_flight.emplace(now + 20us + (happens(weather.reordering) ? 1us * static_cast<int>(random_() % 3000) : 0us),
                        staged_);
    }
  }

  Weather weather;
  Instant now{};
  std::multimap<Instant, Bytes> in_flight;
  size_t sent = 0;

 private:
  bool happens(unsigned percent) { return random_() % 100 < percent; }
  std::mt19937_64 random_;
  Bytes staged_;
};

nic::QpContext& connected_context(nic::Nic& nic, uint16_t index, uint16_t peer, ibv_qp_type type, uint16_t cq) {
  nic::QpContext& qp = nic.segment().qps[index];
  qp.state = IBV_QPS_RTS;
  qp.type = type;
  qp.qpn = {nic.self().slot(), index};
  qp.pd = kPd;
  qp.inbox = {nic.segment().offset_of(&qp.receives), kPd, cq, 0};
  qp.attr = {.path_mtu = IBV_MTU_256,
             .dest_qp_num = QueueNumber{nic.self().slot(), peer}.raw(),
             .qp_access_flags = kRights,
             .max_rd_atomic = 4,
             .max_dest_rd_atomic = 4,
             .min_rnr_timer = 8,
             .timeout = 14,
             .retry_cnt = 7,
             .rnr_retry = 7};
  qp.expected_psn = Psn{0xff'ff00};
  return qp;
}

struct End {
  End(nic::Nic& nic, Network& network, uint16_t index, uint16_t peer, ibv_qp_type type)
      : memory(Mapping::anonymous(kDepth * kLongest)),
        key(nic.keys().reserve(nic::KeyKind::kRegion, kPd)),
        cq(nic, 2 * kDepth, false),
        qp(connected_context(nic, index, peer, type, cq.index())),
        sends(nic.self(), nic.heap(), qp.qpn, cq.context(), {kDepth, 0, 1, 0, 0}, tally),
        receives(nic.self(), nic.heap(), qp.receives, nic::ReceiveQueue::Order::kAsPosted, kDepth, 1),
        requester(nic, qp, sends, network),
        responder(nic, qp, {nic.self().slot(), nic::Stripe{0}}, network) {
    nic.keys().grant(
        key,
        {nic::KeyKind::kRegion, kPd, kRights | nic::kAccessLocalRead, 0, memory.size(), address_of(memory.data()), {}});
    requester.start_at(qp.expected_psn);
  }

  std::span<std::byte> lane(size_t index, size_t size) const { return {memory.data() + index * kLongest, size}; }
  void post(uint32_t lane_index, uint8_t opcode, uint32_t length, uint32_t rkey) {
    nic::SendEntry& entry = sends.past_end(0);
    entry = {.wr_id = lane_index, .length = length, .opcode = opcode, .flags = IBV_SEND_SIGNALED, .sge_count = 1};
    const bool atomic = entry.info().is_atomic();
    entry.remote = {atomic ? 0 : uint64_t{lane_index} * kLongest, 1, 0, rkey, QueueNumber{0}};
    entry.sges()[0] = {uint64_t{lane_index} * kLongest, length, key};
    sends.commit(1);
  }
  void post_receive(uint32_t lane_index) {
    ibv_sge sge{uint64_t{lane_index} * kLongest, kLongest, key};
    EXPECT_TRUE(receives.post({lane_index, nullptr, &sge, 1}).ok());
  }
  std::vector<ibv_wc> completions() {
    std::vector<ibv_wc> found(2 * kDepth);
    found.resize(cq.take(found, nullptr));
    return found;
  }

  Mapping memory;
  uint32_t key;
  nic::CompletionQueue cq;
  nic::QpContext& qp;
  diag::Tally tally;
  nic::SendQueue sends;
  nic::ReceiveQueue receives;
  Requester requester;
  Responder responder;
};

struct World {
  World(uint64_t seed, Weather weather, ibv_qp_type type = IBV_QPT_RC)
      : network(seed, weather), a(nic, network, 1, 2, type), b(nic, network, 2, 1, type) {
    diag::direct_output("", true);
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
    if (!wire::is_sealed({}, bytes)) return true;
    const wire::Packet packet = wire::parse(std::span{bytes}.first(bytes.size() - wire::kIcrcBytes)).value();
    if (!packet.info().is_request()) {
      a.requester.on_response(packet, network.now);
    } else if (nic::can_receive(b.qp.state)) {
      b.responder.on_request(packet);
      b.responder.send_ack();
    }
    return true;
  }
  void run_out(const std::function<void()>& each_step = [] {}) {
    for (int steps = 0; step(); each_step()) ASSERT_LT(++steps, 2'000'000);
  }

  std::mutex control;
  nic::Nic nic{control, memory::SharedPages::Policy::kNever, {}};
  Network network;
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
  EXPECT_EQ(world.network.sent, Window::kMostPackets);
  world.a.requester.on_congestion();
  world.a.requester.on_congestion();  // The same congestion.
  while (world.network.now < Instant{} + 100us) world.step();
  EXPECT_NEAR(world.a.requester.next_psn().ahead_of(world.b.qp.expected_psn), Window::kMostPackets / 2.0, 16);
}

}  // namespace
}  // namespace uroce::roce
