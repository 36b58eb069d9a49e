// A program that sleeps on a CQ which held a completion when it was armed. No option is needed to be told.
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "diagnostics/races.h"

namespace uroce::test {
namespace {

struct Sleep {
  const char* name;
  void (*until_event)(ibv_comp_channel*);
};
void PrintTo(const Sleep& sleep, std::ostream* out) { *out << sleep.name; }

void in_get_event(ibv_comp_channel* channel) {
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  MUST(ibv_get_cq_event(channel, &cq, &context));
}

void in_poll(ibv_comp_channel* channel) {
  std::array<pollfd, 2> entries{{{-1, POLLIN, 0}, {channel->fd, POLLIN, 0}}};
  poll(entries.data(), entries.size(), -1);
}

void in_select(ibv_comp_channel* channel) {
  fd_set reading;
  FD_ZERO(&reading);
  FD_SET(channel->fd, &reading);
  select(channel->fd + 1, &reading, nullptr, nullptr, nullptr);
}

void in_epoll(ibv_comp_channel* channel) {
  const int set = epoll_create1(0);
  epoll_event event{EPOLLIN, {}};
  MUST(epoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &event));
  epoll_wait(set, &event, 1, -1);
}

struct Armed {
  ibv_comp_channel* channel;
  ibv_cq* cq;
  ibv_qp* qp;

  // Once the CQ holds the completion of a receive.
  explicit Armed(const Side& side, unsigned flags = 0, int solicited_only = 0)
      : channel(MUST(ibv_create_comp_channel(side.context))),
        cq(side.new_cq(16, channel)),
        qp(side.new_qp({.cq = cq})) {
    ibv_qp* sender = side.new_qp();
    side.connect(qp, side.address_of(sender));
    side.connect(sender, side.address_of(qp));
    receive(qp, {});
    Request{IBV_WR_SEND}.flags(IBV_SEND_SIGNALED | flags).post(sender);
    side.expect_completion();
    MUST(ibv_req_notify_cq(cq, solicited_only));
  }
  void raise_event() const {
    receive(qp, {});
    MUST(move_to(qp, IBV_QPS_ERR));
  }
};

class Wakeups : public testing::TestWithParam<Sleep> {};
INSTANTIATE_TEST_SUITE_P(, Wakeups,
                         testing::Values(Sleep{"GetEvent", in_get_event}, Sleep{"Poll", in_poll},
                                         Sleep{"Select", in_select}, Sleep{"Epoll", in_epoll}),
                         testing::PrintToStringParamName());

TEST_P(Wakeups, OneThatIsLostIsExplained) {
  alone([](Side& side) {
    const Armed armed{side, IBV_SEND_SOLICITED, GetParam().until_event == in_get_event ? 1 : 0};
    const std::jthread sleeper{GetParam().until_event, armed.channel};
    EXPECT_TRUE(eventually([] { return was_said("lost-wakeup"); }));
    expect_said("lost-wakeup", {"held a completion when it was armed", "armed at"});
    armed.raise_event();
  });
}

TEST(WakeupsKept, ByPollingAfterArmingOrByNotWantingThatCompletion) {
  alone([](Side& side) {
    const Armed polled{side};
    const Armed left_for_later{side};
    const Armed unsolicited{side, 0, 1};
    side.completion(polled.cq);
    const std::jthread other_sleeper{in_poll, unsolicited.channel};
    const std::jthread sleeper{in_get_event, polled.channel};
    std::this_thread::sleep_for(1s);
    expect_nothing_said();
    polled.raise_event();
    unsolicited.raise_event();
  });
}

}  // namespace
}  // namespace uroce::test
