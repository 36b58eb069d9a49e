// Threads, and taking things away during traffic.
#include <thread>

#include "support/side.h"

namespace uroce::test {
namespace {

void in_threads(size_t count, const std::function<void(size_t)>& body) {
  std::vector<std::jthread> threads;
  for (size_t i = 0; i < count; ++i) threads.emplace_back(body, i);
}

TEST(Concurrency, ThreadsShareAQpAndACq) {
  constexpr size_t kThreads = 4;
  constexpr uint32_t kEach = 2000;
  const auto drain = [](const Link& link, std::atomic<uint32_t>& total,
                        const std::function<void(const ibv_wc&)>& on_completion) {
    ibv_wc wc{};
    while (ibv_poll_cq(link.cq, 1, &wc) == 1) {
      EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
      on_completion(wc);
      ++total;
    }
    return total == kThreads * kEach;
  };
  std::vector<std::atomic<int>> seen(kThreads * kEach);
  std::atomic<uint32_t> total = 0;
  run_link(
      {.rnr_timer = 1},
      [&](Link& link) {
        const auto note = [&](const ibv_wc& wc) { ++seen.at(wc.wr_id); };
        in_threads(kThreads, [&](size_t thread) {
          for (uint32_t id = thread * kEach; id < (thread + 1) * kEach; ++id) {
            ASSERT_TRUE(eventually([&] {
              return drain(link, total, note),
                     Request{IBV_WR_SEND_WITH_IMM}.id(id).immediate(id).try_post(link.qp) == 0;
            }));
          }
          EXPECT_TRUE(eventually([&] { return drain(link, total, note); }));
        });
        EXPECT_EQ(std::count(seen.begin(), seen.end(), 1), kThreads * kEach);
      },
      [&](Link& link) {
        for (int i = 0; i < 64; ++i) receive(link.qp, {});
        in_threads(kThreads, [&](size_t) {
          EXPECT_TRUE(eventually([&] {
            return drain(link, total, [&](const ibv_wc& wc) { ++seen.at(wc.imm_data), receive(link.qp, {}); });
          }));
        });
        EXPECT_EQ(std::count(seen.begin(), seen.end(), 1), kThreads * kEach);
      });
}

TEST(Concurrency, ThreadsCreateUseAndDestroyAtOnce) {
  alone([](Side& side) {
    in_threads(4, [&](size_t thread) {
      for (size_t round = 0; round < 50; ++round) {
        ibv_cq* cq = side.new_cq(8);
        ibv_qp* qp = side.new_qp({.cq = cq});
        side.connect(qp, side.address_of(qp));
        const Buffer buffer = side.buffer(kLinkBytes);
        buffer.put(0, pattern(thread + round, 2 * kPage));
        Request{IBV_WR_RDMA_WRITE, {buffer.sge(0, 2 * kPage)}, buffer.remote() + 2 * kPage}.post(qp);
        EXPECT_EQ(side.completion(cq).status, IBV_WC_SUCCESS);
        EXPECT_TRUE(holds(buffer.copy(2 * kPage, 2 * kPage), pattern(thread + round, 2 * kPage)));
        EXPECT_EQ(ibv_destroy_qp(qp) | ibv_destroy_cq(cq) | ibv_dereg_mr(buffer.mr), 0);
      }
    });
  });
}

// Once `revoke` returns, the peer's stream of writes must never touch the memory again.
void expect_revoked(const std::function<void(const Link&, const Buffer&, uint32_t rkey)>& revoke,
                    bool through_window = false) {
  constexpr size_t kSize = 1 << 20;
  constexpr int kRounds = 5;
  const QpOptions options{.timeout = 14, .retries = 2};
  run_sides({[&](Side& side) {
               for (int round = 0; round < kRounds; ++round) {
                 const Link link = link_up(side, options, 1, kSize);
                 link.local.put(0, Bytes(kSize, 0xaa));
                 const auto target = link.hear<Remote>();
                 do {
                   Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kSize)}, target}.post(link.qp);
                 } while (link.completion().status == IBV_WC_SUCCESS);
                 link.meet();
               }
             },
             [&](Side& side) {
               for (int round = 0; round < kRounds; ++round) {
                 const Link link = link_up(side, options, 2, 8);
                 const Buffer target = link.buffer(kSize, kAllRights | IBV_ACCESS_MW_BIND);
                 const Buffer pages_stay_put = link.registered(target.bytes);
                 Remote remote = target.remote();
                 if (through_window) {
                   ibv_mw* window = MUST(ibv_alloc_mw(link.pd, IBV_MW_TYPE_2));
                   remote.rkey = ibv_inc_rkey(window->rkey);
                   Request{IBV_WR_BIND_MW}
                       .bind(window, remote.rkey, {target.mr, target.address(), kSize, IBV_ACCESS_REMOTE_WRITE})
                       .post(link.qp);
                   link.expect_completion();
                 }
                 link.tell(remote);
                 ASSERT_TRUE(eventually([&] { return target.word(kSize - 8) != 0; }));
                 revoke(link, target, remote.rkey);
                 for (size_t offset = kSize; offset > 0; offset -= kPage) target.word(offset - 8) = 0;
                 link.meet();
                 for (size_t offset = kSize; offset > 0; offset -= kPage)
                   ASSERT_EQ(pages_stay_put.word(offset - 8), 0U);
               }
             }});
}

TEST(Concurrency, DeregisteringStopsAPeerInMidCopy) {
  expect_revoked([](const Link&, const Buffer& target, uint32_t) { MUST(ibv_dereg_mr(target.mr)); });
}
TEST(Concurrency, FailingAQpStopsAPeerInMidCopy) {
  expect_revoked([](const Link& link, const Buffer&, uint32_t) { MUST(move_to(link.qp, IBV_QPS_ERR)); });
}
TEST(Concurrency, ResettingAQpStopsAPeerInMidCopy) {
  expect_revoked([](const Link& link, const Buffer&, uint32_t) { MUST(move_to(link.qp, IBV_QPS_RESET)); });
}
TEST(Concurrency, DestroyingAQpStopsAPeerInMidCopy) {
  expect_revoked([](const Link& link, const Buffer&, uint32_t) { MUST(ibv_destroy_qp(link.qp)); });
}

TEST(Concurrency, InvalidatingAWindowStopsAPeerInMidCopy) {
  expect_revoked(
      [](const Link& link, const Buffer&, uint32_t rkey) {
        Request{IBV_WR_LOCAL_INV}.immediate(rkey).post(link.qp);
        // The peer's next write may fail the QP before the invalidation is reported.
        EXPECT_THAT(link.completion().status, testing::AnyOf(IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR));
      },
      true);
}

TEST(Concurrency, FlushesStayBehindAMessageThatIsArriving) {
  constexpr size_t kSize = 1 << 20;
  constexpr uint64_t kReceives = 64;
  const QpOptions options{.timeout = 14, .retries = 2};
  run_sides(
      {[&](Side& side) {
         const Link link = link_up(side, options, 1, kSize);
         do {
           Request{IBV_WR_SEND, {link.local.sge(0, kSize)}}.post(link.qp);
         } while (link.completion().status == IBV_WC_SUCCESS);
       },
       [&](Side& side) {
         const Link link = link_up(side, options, 2, kSize);
         for (uint64_t i = 0; i < kReceives; ++i) receive(link.qp, {link.local.sge(0, kSize)}, i);
         link.expect_completion(IBV_WC_SUCCESS, 0);
         Request{IBV_WR_SEND, {{0, 1, 0}}}.id(kReceives).post(link.qp);  // Fails the QP without waiting for anyone.
         bool flushing = false;
         for (uint64_t next = 1; next < kReceives;) {
           const ibv_wc wc = link.completion();
           if (wc.wr_id == kReceives) continue;
           flushing = flushing || wc.status != IBV_WC_SUCCESS;
           EXPECT_EQ(std::pair(wc.wr_id, wc.status),
                     std::pair(next++, flushing ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS));
         }
       }});
}

}  // namespace
}  // namespace uroce::test
