// A fuzzer for the shared layout: a peer writes garbage over it while traffic flows. Requests may fail, but nobody may
// crash or hang, or store outside the memory that was registered. TEST_SOAK tries many more seeds.
#include <fcntl.h>

#include <cstring>
#include <random>

#include "support/habits.h"

namespace uroce::test {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kTrafficBytes = 8 * kPage;
constexpr uint8_t kGuardByte = 0x5a;

// The lines of this process's and its peers' queues that hold something.
std::vector<uint8_t*> shared_lines_in_use() {
  std::vector<uint8_t*> lines;
  std::ifstream maps{"/proc/self/maps"};
  for (std::string entry; std::getline(maps, entry);) {
    void* first = nullptr;
    void* last = nullptr;
    if (entry.find("/memfd:uroce-queues") == std::string::npos ||
        std::sscanf(entry.c_str(), "%p-%p", &first, &last) != 2)
      continue;
    for (auto* line = static_cast<uint8_t*>(first); line != last; line += kLine) {
      if (std::any_of(line, line + kLine, [](uint8_t byte) { return byte != 0; })) lines.push_back(line);
    }
  }
  return lines;
}

void scribble(std::mt19937_64& random, const std::vector<uint8_t*>& lines) {
  uint8_t* line = lines.at(random() % lines.size());
  uint8_t* word = line + random() % (kLine / 4) * 4;
  switch (random() % 6) {
    case 0: line[random() % kLine] ^= 1 << random() % 8; break;
    case 1: *word += random() % 5 - 2; break;
    case 2: std::memset(word, random() % 2 == 0 ? 0 : 0xff, 4); break;
    case 3: std::memmove(word, lines.at(random() % lines.size()) + (word - line), 4); break;
    case 4: std::memmove(line, lines.at(random() % lines.size()), kLine); break;
    default: std::ranges::generate_n(line, kLine, std::ref(random));
  }
}

// One end of an RC link and of a UD link, which carries on whatever becomes of its requests.
class Traffic {
 public:
  Traffic(const Side& side, uint64_t seed)
      : side_(side),
        random_(seed),
        memory_(allocate(seed % 3 == 0 ? Memory::kMemfd : Memory::kPrivate, 3 * kTrafficBytes)) {
    std::ranges::fill(memory_, kGuardByte);
    region_ = side.registered(memory_.subspan(kTrafficBytes, kTrafficBytes));
    srq_ = seed % 4 < 2 ? side.new_srq(64) : nullptr;
    connected_ = side.connected_qp({.cq = cq_, .srq = srq_, .timeout = 4});
    datagrams_ = side.connected_qp({.type = IBV_QPT_UD, .cq = cq_});
    peer_ = side.swap(side.address_of(datagrams_));
    ah_ = side.new_ah(peer_.gid);
    remote_ = side.swap(region_.remote());
  }

  void flow(int steps) {
    constexpr std::array kOpcodes{IBV_WR_SEND, IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
                                  IBV_WR_RDMA_READ};
    for (int step = 0; step < steps; ++step) {
      const std::vector room{region_.sge(0, 16), region_.sge(16, kTrafficBytes - 16)};
      srq_ != nullptr ? try_receive(srq_, {region_.sge(0, kTrafficBytes)}) : try_receive(connected_, room);
      try_receive(datagrams_, room);
      const size_t length = 1 + random_() % (random_() % 4 == 0 ? kTrafficBytes : 100);
      Request{kOpcodes.at(random_() % kOpcodes.size()), {region_.sge(0, length)}, remote_}.try_post(connected_);
      if (step % 8 == 0)
        Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {region_.sge(0, 8)}, remote_}.operands(1).try_post(connected_);
      Request{IBV_WR_SEND, {region_.sge(0, length % 200)}}.to(ah_, peer_.qpn).try_post(datagrams_);
      if (step % 16 == 0) ibv_req_notify_cq(cq_, 0), sched_yield();
      std::array<ibv_wc, 8> completions{};
      ibv_poll_cq(cq_, completions.size(), completions.data());
      take_event();
    }
  }

  void end() {
    for (ibv_qp* qp : {connected_, datagrams_}) {
      move_to(qp, IBV_QPS_ERR);
      EXPECT_EQ(ibv_destroy_qp(qp), 0);
    }
    EXPECT_EQ(srq_ != nullptr ? ibv_destroy_srq(srq_) : 0, 0);
    EXPECT_EQ(ibv_destroy_cq(cq_), 0);
    EXPECT_EQ(ibv_dereg_mr(region_.mr), 0);
    side_.meet();
    for (const auto guard : {memory_.first(kTrafficBytes), memory_.last(kTrafficBytes)})
      EXPECT_TRUE(holds(guard, Bytes(kTrafficBytes, kGuardByte)));
  }

 private:
  void take_event() {
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    fcntl(channel_->fd, F_SETFL, O_NONBLOCK);
    if (ibv_get_cq_event(channel_, &cq, &context) != 0) return;
    ASSERT_EQ(cq, cq_);
    ibv_ack_cq_events(cq, 1);
  }

  const Side& side_;
  std::mt19937_64 random_;
  std::span<uint8_t> memory_;
  Buffer region_{};
  ibv_comp_channel* channel_ = MUST(ibv_create_comp_channel(side_.context));
  ibv_cq* cq_ = side_.new_cq(512, channel_);
  ibv_srq* srq_ = nullptr;
  ibv_qp* connected_ = nullptr;
  ibv_qp* datagrams_ = nullptr;
  QpAddress peer_{};
  ibv_ah* ah_ = nullptr;
  Remote remote_{};
};

TEST(Garbage, OverTheSharedLayoutCrashesNobodyAndStoresNothingWild) {
  const uint64_t seeds = std::getenv("TEST_SOAK") != nullptr ? 5000 : 150;
  for (uint64_t seed = 1; seed <= seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const auto side_that = [seed](bool scribbles) {
      return [=](Side& side) {
        alarm(kPatience.count());
        Traffic traffic{side, seed * 2 + (scribbles ? 1 : 0)};
        traffic.flow(seed % 5 == 0 ? 100 : 20);
        side.meet();
        std::mt19937_64 random{seed};
        const auto lines = shared_lines_in_use();
        side.meet();
        for (int round = 0; round < 40; ++round) {
          for (uint64_t left = scribbles ? 1 << seed % 7 : 0; left > 0; --left) scribble(random, lines);
          traffic.flow(5);
        }
        traffic.end();
      };
    };
    run_sides({side_that(false), side_that(true)});
  }
}

TEST(Garbage, OverAllOfItIsExplained) {
  run_link(
      {.timeout = 8},
      [](Link& link) {
        Request write{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote};
        write.post(link.qp);
        link.expect_completion();
        link.meet();
        for (uint8_t* line : shared_lines_in_use()) std::memset(line, 0x77, kLine);
        write.try_post(link.qp);
        EXPECT_TRUE(eventually([] { return explanations().find("[shared-memory-garbled]") != std::string::npos; }))
            << explanations();
      },
      [](Link& link) { link.meet(); });
}

}  // namespace
}  // namespace uroce::test
