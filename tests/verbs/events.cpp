// Completion channels, asynchronous events and CQs.
#include <fcntl.h>
#include <sys/epoll.h>

#include <future>
#include <thread>

#include "support/side.h"

namespace uroce::test {
namespace {

// The peer sends one message for each set of flags that it is told.
class Listener {
 public:
  explicit Listener(Side& side, int entries = 64)
      : side_(side),
        channel(MUST(ibv_create_comp_channel(side.context))),
        cq(MUST(ibv_create_cq(side.context, entries, &side, channel, 0))),
        qp(side.connected_qp({.cq = cq})) {}
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() { side_.tell(-1); }

  void have_sent(int flags = 0) const {
    receive(qp, {});
    side_.swap(flags);
  }
  void expect_event(bool acknowledge = true) const {
    ASSERT_TRUE(is_readable(channel->fd, kPatience));
    ibv_cq* from = nullptr;
    void* context = nullptr;
    MUST(ibv_get_cq_event(channel, &from, &context));
    EXPECT_EQ(from, cq);
    EXPECT_EQ(context, &side_);
    if (acknowledge) ibv_ack_cq_events(from, 1);
  }
  void expect_no_event() const { EXPECT_FALSE(is_readable(channel->fd, kQuietTime)); }

 private:
  Side& side_;

 public:
  ibv_comp_channel* channel;
  ibv_cq* cq;
  ibv_qp* qp;
};

void with_sender(const SideBody& body) {
  run_sides({body, [](Side& side) {
               ibv_qp* qp = side.connected_qp({.timeout = 14, .retries = 2});
               for (int flags = 0; (flags = side.hear<int>()) >= 0;) {
                 Request{IBV_WR_SEND}.flags(IBV_SEND_SIGNALED | flags).post(qp);
                 side.tell<int>(side.completion().status);
               }
             }});
}

TEST(Events, ArmingGivesOneEventAndOnlyForLaterCompletions) {
  with_sender([](Side& side) {
    const Listener listener{side};
    listener.have_sent();
    listener.expect_no_event();
    MUST(ibv_req_notify_cq(listener.cq, 0));
    MUST(ibv_req_notify_cq(listener.cq, 0));
    listener.expect_no_event();
    listener.have_sent();
    listener.expect_event();
    listener.have_sent();
    listener.expect_no_event();
  });
}

TEST(Events, SolicitedOnlyWaitsForTheFlagOrAnError) {
  with_sender([](Side& side) {
    const Listener listener{side};
    MUST(ibv_req_notify_cq(listener.cq, 1));
    listener.have_sent();
    listener.expect_no_event();
    listener.have_sent(IBV_SEND_SOLICITED);
    listener.expect_event();

    MUST(ibv_req_notify_cq(listener.cq, 0));
    MUST(ibv_req_notify_cq(listener.cq, 1));  // Does not narrow the request before it.
    listener.have_sent();
    listener.expect_event();

    MUST(ibv_req_notify_cq(listener.cq, 1));
    receive(listener.qp, {});
    MUST(move_to(listener.qp, IBV_QPS_ERR));
    listener.expect_event();
  });
}

// The pauses are longer than uroce waits before it looks for a lost wake-up.
TEST(Events, ArmingAgainOverTheSameCompletionLeavesOtherCallsFree) {
  with_sender([](Side& side) {
    const Listener listener{side};
    listener.have_sent(IBV_SEND_SOLICITED);
    MUST(ibv_req_notify_cq(listener.cq, 0));
    listener.have_sent();
    listener.expect_event();
    std::this_thread::sleep_for(300ms);
    MUST(ibv_req_notify_cq(listener.cq, 1));
    std::this_thread::sleep_for(300ms);
    receive(listener.qp, {});
    MUST(move_to(listener.qp, IBV_QPS_ERR));
    listener.expect_event();
  });
}

TEST(Events, DescriptorsHonourNonblockingAndEdgeTriggeredEpoll) {
  with_sender([](Side& side) {
    const Listener listener{side};
    MUST(fcntl(listener.channel->fd, F_SETFL, O_NONBLOCK));
    MUST(fcntl(side.context->async_fd, F_SETFL, O_NONBLOCK));
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    ibv_async_event event{};
    EXPECT_EQ(ibv_get_cq_event(listener.channel, &cq, &context), -1);
    EXPECT_EQ(errno, EAGAIN);
    EXPECT_EQ(ibv_get_async_event(side.context, &event), -1);
    EXPECT_EQ(errno, EAGAIN);

    const int poller = epoll_create1(0);
    epoll_event watched{EPOLLIN | EPOLLET, {}};
    MUST(epoll_ctl(poller, EPOLL_CTL_ADD, listener.channel->fd, &watched));
    for (int edge = 0; edge < 2; ++edge) {  // The second comes while the first is unread.
      MUST(ibv_req_notify_cq(listener.cq, 0));
      listener.have_sent();
      EXPECT_EQ(epoll_wait(poller, &watched, 1, 20'000), 1);
      EXPECT_EQ(epoll_wait(poller, &watched, 1, 10), 0);
    }
    listener.expect_event();
    listener.expect_event();
    listener.expect_no_event();
  });
}

TEST(Events, ASendCompletionRaisesOneToo) {
  with_sender([](Side& side) {
    const Listener listener{side};
    MUST(ibv_req_notify_cq(listener.cq, 0));
    Request{IBV_WR_RDMA_WRITE}.post(listener.qp);
    listener.expect_event();
  });
}

TEST(Events, DestroyingACqWithdrawsUnreadEventsAndWaitsForReadOnes) {
  with_sender([](Side& side) {
    const Listener listener{side};
    for (int i = 0; i < 2; ++i) {
      MUST(ibv_req_notify_cq(listener.cq, 0));
      listener.have_sent();
      if (i == 0) listener.expect_event(false);
    }
    MUST(ibv_destroy_qp(listener.qp));
    auto destroyed = std::async(std::launch::async, ibv_destroy_cq, listener.cq);
    EXPECT_EQ(destroyed.wait_for(kQuietTime), std::future_status::timeout);
    side.expect_explained("events-unacknowledged");
    ibv_ack_cq_events(listener.cq, 1);
    EXPECT_EQ(destroyed.get(), 0);
    listener.expect_no_event();
  });
}

TEST(Events, DestroyingAQpWaitsForItsEvent) {
  run_link(
      {},
      [](Link& link) {
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, {0, link.remote.rkey}}.post(link.qp);
      },
      [](Link& link) {
        ASSERT_TRUE(is_readable(link.context->async_fd, kPatience));
        ibv_async_event event{};
        MUST(ibv_get_async_event(link.context, &event));
        auto destroyed = std::async(std::launch::async, ibv_destroy_qp, link.qp);
        EXPECT_EQ(destroyed.wait_for(kQuietTime), std::future_status::timeout);
        ibv_ack_async_event(&event);
        EXPECT_EQ(destroyed.get(), 0);
      });
}

TEST(Events, AThreadMayBeCancelledWhileItWaits) {
  alone([](Side& side) {
    pthread_t thread{};
    MUST(pthread_create(
        &thread, nullptr,
        [](void* context) -> void* {
          ibv_async_event event{};
          ibv_get_async_event(static_cast<ibv_context*>(context), &event);
          return nullptr;
        },
        side.context));
    std::this_thread::sleep_for(kQuietTime);
    pthread_cancel(thread);
    void* result = nullptr;
    pthread_join(thread, &result);
    EXPECT_NE(result, nullptr);
    EXPECT_NE(ibv_alloc_pd(side.context), nullptr);
  });
}

TEST(Events, OverflowIsReportedAndFailsTheQp) {
  with_sender([](Side& side) {
    const Listener listener{side, 3};
    for (int i = 0; i < listener.cq->cqe; ++i) listener.have_sent();
    side.expect_no_event();
    listener.have_sent();
    EXPECT_EQ(side.expect_event(IBV_EVENT_CQ_ERR).element.cq, listener.cq);
    EXPECT_EQ(side.expect_event(IBV_EVENT_QP_FATAL).element.qp, listener.qp);
    EXPECT_EQ(state_of(listener.qp), IBV_QPS_ERR);
    side.expect_explained("cq-overflow");
  });
}

TEST(Events, ModerationWaitsForTheCountOrThePeriod) {
  with_sender([](Side& side) {
    const Listener listener{side};
    ibv_modify_cq_attr attr{IBV_CQ_ATTR_MODERATE, {3, 4000}};
    side.require(ibv_modify_cq(listener.cq, &attr) == 0, "CQ moderation");
    MUST(ibv_req_notify_cq(listener.cq, 0));
    const auto began = std::chrono::steady_clock::now();
    listener.have_sent();
    listener.expect_event();
    EXPECT_GE(std::chrono::steady_clock::now() - began, 4ms);
    MUST(ibv_req_notify_cq(listener.cq, 0));
    for (int i = 0; i < 3; ++i) listener.have_sent();
    listener.expect_event();
    listener.expect_no_event();
  });
}

TEST(Events, ResizingKeepsCompletionsInOrder) {
  run_sides({[](Side& side) {
               constexpr uint64_t kMessages = 3000;
               side.cq = side.new_cq(64);
               ibv_qp* qp = side.connected_qp();
               for (uint64_t i = 0; i < 64; ++i) receive(qp, {}, i);
               side.swap(uint64_t{8});
               side.meet();
               EXPECT_EQ(ibv_resize_cq(side.cq, 4), EINVAL);
               EXPECT_EQ(ibv_resize_cq(side.cq, side.limits.max_cqe + 1), EINVAL);
               side.swap(kMessages - 8);
               for (uint64_t i = 0; i < kMessages; ++i) {
                 if (i % 100 == 0) MUST(ibv_resize_cq(side.cq, i % 200 == 0 ? 500 : 64));
                 side.expect_completion(IBV_WC_SUCCESS, i);
                 receive(qp, {}, i + 64);
               }
               EXPECT_GE(side.cq->cqe, 64);
               side.meet();
             },
             [](Side& side) {
               ibv_qp* qp = side.connected_qp();
               for (int burst = 0; burst < 2; ++burst) {
                 for (auto left = side.swap(uint64_t{}); left > 0; --left) {
                   Request{IBV_WR_SEND}.post(qp);
                   side.expect_completion();
                 }
                 side.meet();
               }
             }});
}

}  // namespace
}  // namespace uroce::test
