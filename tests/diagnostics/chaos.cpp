// Each freedom of --chaos makes its race strike, and spares the correct program.
#include "cm/peer.h"
#include "diagnostics/races.h"

namespace uroce::test {
namespace {

// Repeats a race until it strikes. The other side calls `follow`.
void expect_to_strike(const Pair& pair, const std::function<bool()>& race) {
  bool has_struck = false;
  for (const auto end = std::chrono::steady_clock::now() + kPatience;
       pair.swap(!has_struck && std::chrono::steady_clock::now() < end);)
    has_struck = race();
  EXPECT_TRUE(has_struck);
}
void follow(const Pair& pair, const std::function<void()>& round) {
  for (bool goes_on = pair.hear<bool>(); pair.tell(goes_on), goes_on; goes_on = pair.hear<bool>()) round();
}
void stand_by(Pair& pair) {
  follow(pair, [] {});
}

void spin_until(const std::function<bool()>& condition) {
  for (const auto end = std::chrono::steady_clock::now() + kPatience; !condition(); std::this_thread::yield())
    ASSERT_LT(std::chrono::steady_clock::now(), end);
}

// Gives the remote word.
uint64_t fetch(const Pair& pair, size_t offset) {
  pair.read(8 * kPage, 8, offset).post(pair.qp);
  pair.complete();
  return pair.local.word(8 * kPage);
}

TEST(Chaos, ReadsASendBufferLate) {
  run_pair(
      kChaos,
      [](Pair& pair) {
        expect_to_strike(pair, [&] {
          pair.local.word(0) = 1;
          pair.write(0, 8, 0).post(pair.qp);
          std::this_thread::sleep_for(8ms);
          pair.local.word(0) = 2;
          pair.complete();
          return fetch(pair, 0) == 2;
        });
      },
      stand_by);
}

TEST(Chaos, LetsOnlyUnfencedRequestsOvertakeARead) {
  enum class Later : uint8_t { kWriteOverIt, kAtomicOverIt, kWriteFromIt };
  for (const Later later : {Later::kWriteOverIt, Later::kAtomicOverIt, Later::kWriteFromIt}) {
    run_pair(
        kChaos,
        [=](Pair& pair) {
          const auto is_overtaken = [&](unsigned flags) {
            const uint64_t before = fetch(pair, 0);
            pair.local.word(0) = pair.local.word(kPage) = before + 1;
            pair.read(0, 512, 0).post(pair.qp);
            Request request = later == Later::kAtomicOverIt ? pair.add(kPage, 0) : pair.write(kPage, 8, 0);
            if (later == Later::kWriteFromIt) request = pair.write(0, 8, kPage);
            request.flags(IBV_SEND_SIGNALED | flags).id(1).post(pair.qp);
            pair.expect_completion(IBV_WC_SUCCESS, 0);
            pair.expect_completion(IBV_WC_SUCCESS, 1);
            return (later == Later::kWriteFromIt ? fetch(pair, kPage) : pair.local.word(0).load()) != before;
          };
          for (int round = 0; round < 50; ++round) ASSERT_FALSE(is_overtaken(IBV_SEND_FENCE));
          expect_to_strike(pair, [&] { return is_overtaken(0); });
        },
        stand_by);
  }
}

TEST(Chaos, LetsQpsOvertakeEachOther) {
  run_pair(
      kChaos,
      [](Pair& pair) {
        expect_to_strike(pair, [&] {
          pair.local.word(0) = 1;
          pair.local.word(8) = 2;
          pair.write(0, 8, 0).post(pair.qp);
          pair.write(8, 8, 0).post(pair.other_qp);
          pair.complete(2);
          return fetch(pair, 0) == 1;
        });
      },
      stand_by);
}

// The target takes the word at `flag` to mean that the 1000 bytes at 0 have come. They all hold the round's number.
void watch_flag(const Variables& variables, unsigned access, size_t flag, bool is_one_message, bool is_reliable) {
  constexpr size_t kBytes = 1000;
  run_pair(
      variables,
      [&](Pair& pair) {
        pair.remote = pair.hear<Remote>();
        uint8_t round = 0;
        follow(pair, [&] {
          pair.local.put(0, Bytes(kPage, ++round));
          std::vector requests{pair.write(0, kBytes, 0), pair.write(0, 8, flag)};
          if (is_one_message) requests.pop_back();
          MUST(post_chain(pair.qp, requests).first);
          pair.complete(static_cast<int>(requests.size()));
        });
      },
      [&](Pair& pair) {
        const Buffer buffer = pair.registered(map_pages(kPage), kReadWrite | access);
        pair.tell(buffer.remote());
        uint8_t round = 0;
        const auto is_early = [&] {
          ++round;
          spin_until([&] { return std::atomic_ref{buffer.bytes[flag + 7]} == round; });
          return buffer.copy(0, kBytes) != Bytes(kBytes, round);
        };
        if (!is_reliable) return expect_to_strike(pair, is_early);
        while (pair.swap(round < 100)) EXPECT_FALSE(is_early());
      });
}

TEST(Chaos, PlacesTheLastWordEarlyUnlessTheProfileSaysNot) {
  watch_flag(kChaos, 0, 992, true, false);
  Variables as_connectx = kChaos;
  as_connectx.emplace_back("UROCE_SET", "last_word_placed_last=true");
  watch_flag(as_connectx, 0, 992, true, true);
  watch_flag(as_connectx, 0, 896, true, false);
}

TEST(Chaos, ReordersWritesOnlyInARelaxedRegion) {
  watch_flag(kChaos, IBV_ACCESS_RELAXED_ORDERING, 2048, false, false);
  watch_flag(kChaos, 0, 2048, false, true);
}

TEST(Chaos, CompletesBetweenAPollAndTheArming) {
  run_pair(
      kChaos,
      [](Pair& pair) {
        ibv_comp_channel* channel = MUST(ibv_create_comp_channel(pair.context));
        expect_to_strike(pair, [&] {
          ibv_cq* cq = pair.new_cq(4, channel);
          Request{IBV_WR_RDMA_WRITE}.post(connected_to_itself(pair, {.cq = cq}));
          if (ibv_wc wc{}; ibv_poll_cq(cq, 1, &wc) != 0) return false;
          MUST(ibv_req_notify_cq(cq, 0));
          pair.completion(cq);
          if (!is_readable(channel->fd, kQuietTime)) return true;
          void* context = nullptr;
          MUST(ibv_get_cq_event(channel, &cq, &context));
          return false;
        });
      },
      stand_by);
}

TEST(Chaos, CompletesASendAfterItsAnswerIfTheProfileAllows) {
  Variables variables = kChaos;
  variables.emplace_back("UROCE_SET", "send_completes_first=false");
  run_configured(variables, {[](Side& side) {
                   ibv_qp* qp = connected_to_itself(side);
                   bool has_struck = false;
                   for (uint64_t round = 0; round < 200; ++round) {
                     receive(qp, {}), receive(qp, {});
                     MUST(post_chain(qp, {Request{IBV_WR_SEND}.id(1), Request{IBV_WR_SEND}.id(2)}).first);
                     std::vector<uint64_t> ids(4);
                     std::ranges::generate(ids, [&] { return side.expect_completion().wr_id; });
                     has_struck |= ids == std::vector<uint64_t>{0, 0, 1, 2};
                     std::erase(ids, 0);
                     ASSERT_EQ(ids, (std::vector<uint64_t>{1, 2}));
                   }
                   EXPECT_TRUE(has_struck);
                 }});
}

TEST(Chaos, BringsAFirstMessageBeforeEstablished) {
  const auto chaotic = [](const PeerBody& body) {
    return [=](const Lines& lines) {
      for (const auto& [name, value] : kChaos) setenv(name, value, 1);
      Peer peer{lines};
      body(peer);
      lines.part();
    };
  };
  run_processes({chaotic([](Peer& peer) {
                   peer.listener();
                   bool has_struck = false;
                   for (int round = 0; peer.tell(!has_struck && round < 100), !has_struck && round < 100; ++round) {
                     rdma_cm_id* id = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
                     add_qp(id);
                     receive(id->qp, {});
                     MUST(rdma_accept(id, nullptr));
                     next_completion(id->recv_cq);
                     has_struck = !is_readable(peer.channel->fd, 0ms);
                     peer.expect(RDMA_CM_EVENT_ESTABLISHED);
                   }
                   EXPECT_TRUE(has_struck);
                 }),
                 chaotic([](Peer& peer) {
                   for (const auto port = peer.hear<uint16_t>(); peer.hear<bool>();)
                     Request{IBV_WR_SEND}.post(peer.connect_to(port)->qp);
                 })});
}

}  // namespace
}  // namespace uroce::test
