// What a peer that dies, stops or is a stranger can and cannot do to a process.
#include <sys/resource.h>
#include <sys/socket.h>

#include <random>
#include <thread>

#include "host/maps.h"
#include "support/habits.h"
#include "support/surroundings.h"

namespace uroce::test {
namespace {

constexpr size_t kLarge = 32 << 20;

// Sends large messages, one each time that it is told to.
void large_sender(Side& side) {
  const Link link = link_up(side, {}, 1, kLarge);
  link.local.put(0, Bytes(kLarge, 0xaa));
  link.tell(getpid());
  for (;;) {
    link.hear<char>();
    Request{IBV_WR_SEND, {link.local.sge(0, kLarge)}}.post(link.qp);
    link.completion();
  }
}

// Returns with the peer stopped in the middle of the copy that `start` asks for. `finish` awaits one that was missed.
pid_t stop_between(const Link& link, const std::function<void()>& start, const std::function<void()>& finish) {
  const auto peer = link.hear<pid_t>();
  for (int tries = 0; tries < 100; ++tries) {
    link.local.word(kLarge / 8) = link.local.word(kLarge - 8) = 0;
    start();
    while (link.local.word(kLarge / 8) == 0) sched_yield();
    const Undo resume = stop_process(peer);
    if (link.local.word(kLarge - 8) == 0) return peer;
    resume();
    finish();
  }
  throw std::runtime_error("the peer was never caught in mid-copy");
}

// Into a receive, whose wr_id is 1.
template <class Queue>
pid_t stop_in_mid_copy(const Link& link, Queue* queue) {
  return stop_between(
      link, [&] { receive(queue, {link.local.sge(0, kLarge)}, 1), link.tell('g'); }, [&] { link.expect_completion(); });
}

void small_sender(Side& side) {
  ibv_qp* qp = side.connected_qp();
  side.meet();
  Request{IBV_WR_SEND}.post(qp);
  side.expect_completion();
}

TEST(Peers, OneKilledInMidMessageBlocksNobodyAndItsReceiveIsFlushed) {
  run_sides({[](Side& side) {
               ibv_srq* srq = side.new_srq(2);
               const Link link = link_up(side, {.srq = srq}, 2, kLarge);
               side.connected_qp({.srq = srq}, 1);
               const pid_t sender = stop_in_mid_copy(link, srq);
               receive(srq, {}, 2);
               side.meet(1);
               side.expect_completion(IBV_WC_SUCCESS, 2);  // Even while it is only stopped.
               kill(sender, SIGKILL);
               EXPECT_EQ(ibv_dereg_mr(link.local.mr), 0);
               side.expect_no_completion();
               MUST(move_to(link.qp, IBV_QPS_ERR));
               EXPECT_EQ(side.expect_completion(IBV_WC_WR_FLUSH_ERR, 1).qp_num, link.qp->qp_num);
               side.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED);
               EXPECT_THAT((std::array{try_receive(srq, {}), try_receive(srq, {}), try_receive(srq, {})}),
                           testing::ElementsAre(0, 0, ENOMEM));
             },
             large_sender, small_sender});
}

TEST(Peers, FlushesWaitInOrderForOneThatIsStoppedOrDies) {
  for (const int signal : {SIGCONT, SIGKILL}) {
    run_sides({[&](Side& side) {
                 const Link link = link_up(side, {}, 2, kLarge);
                 const pid_t sender = stop_in_mid_copy(link, link.qp);
                 receive(link.qp, {}, 2);
                 Request{IBV_WR_SEND, {{0, 1, 0}}}.id(3).post(link.qp);
                 link.expect_completion(IBV_WC_LOC_PROT_ERR, 3);
                 link.expect_no_completion();
                 kill(sender, signal);
                 link.expect_completion(signal == SIGCONT ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR, 1);
                 link.expect_completion(IBV_WC_WR_FLUSH_ERR, 2);
                 if (signal == SIGCONT) kill(sender, SIGKILL);
               },
               large_sender});
  }
}

// Writes all of a window, once each time that it is told to.
void large_writer(Side& side) {
  const Link link = link_up(side, {}, 1, kLarge);
  link.local.put(0, Bytes(kLarge, 0xaa));
  link.tell(getpid());
  for (;;) {
    Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kLarge)}, link.hear<Remote>()}.post(link.qp);
    link.completion();
    link.tell('d');
  }
}

pid_t stop_in_mid_write(const Link& link, Remote remote) {
  return stop_between(
      link, [&] { link.tell(remote); }, [&] { link.hear<char>(); });
}

TEST(Peers, AnInvalidationWaitsOnlyForOneThatIsUsingItsKey) {
  run_sides({[](Side& side) {
               const Link link = link_up(side, {}, 2, kLarge);
               const Buffer region = link.registered(link.local.bytes, kAllRights | IBV_ACCESS_MW_BIND);
               const auto bind = [&] {
                 ibv_mw* window = MUST(ibv_alloc_mw(link.pd, IBV_MW_TYPE_2));
                 Request{IBV_WR_BIND_MW}
                     .bind(window, window->rkey, {region.mr, region.address(), kLarge, IBV_ACCESS_REMOTE_WRITE})
                     .post(link.qp);
                 link.expect_completion();
                 return window->rkey;
               };
               const uint32_t idle = bind();
               const uint32_t busy = bind();
               const pid_t writer = stop_in_mid_write(link, {region.address(), busy});
               Request{IBV_WR_LOCAL_INV}.immediate(idle).id(4).post(link.qp);
               link.expect_completion(IBV_WC_SUCCESS, 4);
               Request{IBV_WR_LOCAL_INV}.immediate(busy).id(5).post(link.qp);
               link.expect_no_completion();
               EXPECT_FALSE(
                   is_moved(link.registered(map_pages(kPage)).bytes.data()));  // Gives up on the move, and returns.
               kill(writer, SIGKILL);
               link.expect_completion(IBV_WC_SUCCESS, 5);
             },
             large_writer});
}

TEST(Peers, ADeregistrationThatWaitsForOneSaysSoAndHoldsUpNoOtherCall) {
  run_sides({[](Side& side) {
               const Link link = link_up(side, {}, 2, kLarge);
               const pid_t writer = stop_in_mid_write(link, link.local.remote());
               std::atomic<bool> returned = false;
               const std::jthread deregistering{[&] { returned = ibv_dereg_mr(link.local.mr) == 0; }};
               EXPECT_TRUE(eventually([] { return explanations().find("[peer-holds-up]") != std::string::npos; }));
               link.expect_explained("peer-holds-up", "process " + std::to_string(writer));
               EXPECT_EQ(ibv_destroy_qp(link.new_qp()), 0);
               EXPECT_FALSE(returned);
               kill(writer, SIGKILL);
               EXPECT_TRUE(eventually([&] { return returned.load(); }));
             },
             large_writer});
}

TEST(Peers, OneThatIsStoppedStillTakesMessagesAndOneSidedRequests) {
  run_link(
      {},
      [](Link& link) {
        const auto target = link.hear<pid_t>();
        stop_process(target);
        Request{IBV_WR_SEND, {link.local.sge(0, 100)}}.post(link.qp);
        Request{IBV_WR_RDMA_READ, {link.local.sge(kPage, 100)}, link.remote}.post(link.qp);
        Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {link.local.sge(0, 8)}, link.remote + kPage}.post(link.qp);
        for (int i = 0; i < 3; ++i) link.expect_completion();
        kill(target, SIGCONT);
        EXPECT_EQ(link.local.copy(kPage, 100), pattern(1, 100));
      },
      [](Link& link) {
        receive(link.qp, {link.local.sge(0, 100)});
        link.tell(getpid());
        link.expect_completion();
      });
}

TEST(Peers, KilledAtRandomLoseNoReceiveOfADatagramQueue) {
  constexpr size_t kSenders = 12;
  constexpr uint64_t kDepth = 16;
  constexpr size_t kSize = 4096 + kGrhBytes;
  const QpOptions options{.type = IBV_QPT_UD, .cap = {kDepth, kDepth, 1, 1, 0}};
  std::vector<SideBody> bodies(kSenders + 1, [&](Side& side) {
    const QpAddress target = side.hear<QpAddress>();
    ibv_qp* qp = side.new_qp(options);
    side.connect(qp, {});
    ibv_ah* ah = side.new_ah(target.gid);
    const Buffer data = side.buffer(kSize);
    data.put(0, pattern(1, 4096));
    side.tell(getpid());
    for (;;) {
      Request{IBV_WR_SEND, {data.sge(0, 4096)}}.to(ah, target.qpn).post(qp);
      side.completion();
    }
  });
  bodies.front() = [&](Side& side) {
    ibv_qp* qp = side.new_qp(options);
    side.connect(qp, {});
    const Buffer inbox =
        side.buffer(kDepth * kSize, kAllRights | IBV_ACCESS_ON_DEMAND);  // Slow copies widen the target.
    const auto repost = [&](uint64_t slot) {
      inbox.word(slot * kSize + kSize - 8) = 0, receive(qp, {inbox.sge(slot * kSize, kSize)}, slot);
    };
    for (uint64_t slot = 0; slot < kDepth; ++slot) repost(slot);
    std::mt19937 random{1};
    const Bytes expected = pattern(1, 4096);
    for (size_t line = 0; line < kSenders; ++line) {
      side.tell(side.address_of(qp), line);
      const auto sender = side.hear<pid_t>(line);
      for (size_t left = 100 + random() % 100; left > 0; --left) {
        const uint64_t slot = side.expect_completion().wr_id;
        ASSERT_TRUE(holds(inbox.bytes.subspan(slot * kSize + kGrhBytes, 4096), expected));
        repost(slot);
      }
      kill(sender, SIGKILL);
      side.await_end(line);
    }
    MUST(move_to(qp, IBV_QPS_ERR));
    std::vector<int> seen(kDepth);
    for (uint64_t i = 0; i < kDepth; ++i) ++seen.at(side.completion().wr_id);
    EXPECT_THAT(seen, testing::Each(1));
    side.expect_no_completion();
  };
  run_sides(bodies);
}

TEST(Peers, ThatAreGoneLeaveNoDescriptorOrMapping) {
  const auto exchange = [](Side& side) {
    const Link link = link_up(side, {}, 1);
    Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.remote + kPage}.post(link.qp);
    link.expect_completion();
    link.meet();
    MUST(ibv_dereg_mr(link.local.mr));
  };
  run_sides({[&](Side& side) {
               const auto before = footprint();
               exchange(side);
               EXPECT_TRUE(footprint_falls_to(before));
             },
             [&](Side& side) {
               exchange(side);
               raise(SIGKILL);
             }});
}

TEST(Peers, ReadsBeyondTheRespondersDepthFailWhenPostedTogether) {
  run_link(
      {.read_depth = 4}, {.responder_depth = 2},
      [](Link& link) {
        const Request read{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.remote};
        for (const size_t count : {2, 2, 3}) MUST(post_chain(link.qp, std::vector(count, read)).first);
        for (int i = 0; i < 6; ++i) link.expect_completion();
        link.expect_completion(IBV_WC_REM_INV_REQ_ERR);
        link.expect_explained("read-depth");
      },
      passive);
}

TEST(Peers, InDifferentPartitionsTimeOut) {
  run_link(
      {.pkey_index = 2, .timeout = 8}, {.pkey_index = 3},
      [](Link& link) {
        Request{IBV_WR_RDMA_WRITE}.post(link.qp);
        link.expect_completion(IBV_WC_RETRY_EXC_ERR);
        link.expect_explained("pkey-mismatch");
      },
      passive);
}

TEST(Peers, AreReachedThroughTheirMemoryFileWhereProcessVmIsForbidden) {
  run_link(
      {},
      [](Link& link) {
        forbid_reaching_other_processes();
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 100)}, link.remote}.post(link.qp);
        Request{IBV_WR_RDMA_READ, {link.local.sge(kPage, 100)}, link.remote}.post(link.qp);
        for (int i = 0; i < 2; ++i) link.expect_completion();
        EXPECT_EQ(link.local.copy(kPage, 100), pattern(1, 100));
      },
      passive);
}

struct Answer {
  uint64_t build;
  size_t files;
};

// Greets the process that has this QP, as a peer would.
Answer greet(uid_t owner, uint32_t qpn, uint64_t build) {
  const int connection = call_socket(owner, std::to_string(qpn >> 16));
  std::array<uint64_t, 2> greeting{build, (qpn >> 16) % 255 + 1};
  send(connection, greeting.data(), sizeof greeting, MSG_NOSIGNAL);
  iovec vector{greeting.data(), sizeof greeting};
  std::array<uint64_t, 16> control{};
  msghdr reply{nullptr, 0, &vector, 1, control.data(), sizeof control, 0};
  if (recvmsg(connection, &reply, 0) <= 0) return {};
  return {greeting[0], reply.msg_controllen == 0 ? 0 : (CMSG_FIRSTHDR(&reply)->cmsg_len - CMSG_LEN(0)) / sizeof(int)};
}

TEST(Peers, OfAnotherBuildOrUserAreGivenNothing) {
  const uid_t owner = geteuid();
  run_sides({[](Side& side) { side.tell(side.new_qp()->qp_num); },
             [&](Side& side) {
               const auto qpn = side.hear<uint32_t>();
               const Answer to_other_build = greet(owner, qpn, 0);
               EXPECT_EQ(to_other_build.files, 0U);
               EXPECT_EQ(greet(owner, qpn, to_other_build.build).files, 3U);
               if (seteuid(65534) != 0) skip("only root can act as another user");
               EXPECT_EQ(greet(owner, qpn, to_other_build.build).files, 0U);
             }});
}

TEST(Peers, AnIdleProcessNeverWakes) {
  run_link(
      {},
      [](Link& link) {
        Request{IBV_WR_SEND}.post(link.qp);
        link.meet();
        link.expect_completion();
        const auto switches = [] {
          rusage all{};
          rusage own{};
          getrusage(RUSAGE_SELF, &all), getrusage(RUSAGE_THREAD, &own);
          return all.ru_nvcsw - own.ru_nvcsw;
        };
        EXPECT_TRUE(eventually([&] {
          const long before = switches();
          std::this_thread::sleep_for(200ms);
          return switches() == before;
        }));
      },
      [](Link& link) {
        link.meet();
        receive(link.qp, {});
      });
}

}  // namespace
}  // namespace uroce::test
