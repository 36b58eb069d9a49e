// The connection manager's waits that hide a program's race, and the race that shows when each is turned off.
#include <thread>

#include "peer.h"

namespace uroce::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// For the processes that a test starts.
class Allowances : public testing::Test {
 protected:
  static void set(const char* assignment) { setenv("UROCE_SET", assignment, 1); }
  void TearDown() override { unsetenv("UROCE_SET"); }
};

// A wait that is on delays every try, so the quickest of these tells whether it is, however busy the machine.
constexpr int kTries = 8;

// Tells the other process a port that is bound and does not listen, on a host that answers requests.
rdma_cm_id* bound_port(const Peer& peer) {
  peer.listener();
  rdma_cm_id* id = peer.new_id();
  MUST(rdma_bind_addr(id, Address{"::", 0}.get()));
  peer.tell(ntohs(rdma_get_src_port(id)));
  return id;
}

uint16_t hear_bound_port(const Peer& peer) {
  peer.hear<uint16_t>();  // The listener's.
  return peer.hear<uint16_t>();
}

// Gives the time of the call.
Clock::time_point start_connecting(const Peer& peer, uint16_t port) {
  rdma_cm_id* id = peer.resolved(port);
  add_qp(id);
  const auto now = Clock::now();
  MUST(rdma_connect(id, nullptr));
  return now;
}

TEST_F(Allowances, ARequestIsRepeatedForAServerThatListensLate) {
  set("cm_listener_wait_ms=5000");
  run_peers({[](Peer& peer) {
               rdma_cm_id* late = bound_port(peer);
               peer.meet();
               std::this_thread::sleep_for(150ms);  // Too late for the default.
               MUST(rdma_listen(late, 1));
               peer.accept_one();
             },
             [](Peer& peer) {
               start_connecting(peer, hear_bound_port(peer));
               peer.meet();
               peer.expect(RDMA_CM_EVENT_ESTABLISHED);
             }});
}

void expect_rejections(int tries, bool after_both_pauses) {
  run_peers({bound_port, [&](Peer& peer) {
               const uint16_t port = hear_bound_port(peer);
               auto quickest = Clock::duration::max();
               for (int tried = 0; tried < tries; ++tried) {
                 const auto asked = start_connecting(peer, port);
                 peer.expect(RDMA_CM_EVENT_REJECTED, 8);
                 quickest = std::min(quickest, Clock::now() - asked);
               }
               EXPECT_EQ(quickest >= 105ms, after_both_pauses);
             }});
}

TEST_F(Allowances, ByDefaultNoListenerIsReportedAfterBothPauses) { expect_rejections(1, true); }

TEST_F(Allowances, WithoutTheListenerWaitTheFirstAnswerStands) {
  set("cm_listener_wait_ms=0");
  expect_rejections(kTries, false);
}

// Each time, the server spins on its CQ and then stops, as if it had lost its core, and the client sends once and
// disconnects. `await_end` takes the event and the completion, and the whole is timed from the last empty poll.
void disconnect_from_a_poller(int tries, bool is_held_back, const std::function<void(Peer&, rdma_cm_id*)>& await_end) {
  constexpr int kEmptyPolls = 2000;
  run_peers({[&](Peer& peer) {
               peer.listener();
               auto quickest = Clock::duration::max();
               for (int tried = 0; tried < tries; ++tried) {
                 rdma_cm_id* id = peer.accept_one();
                 receive(id->qp, {});
                 ibv_wc wc{};
                 for (int polls = 0; polls < kEmptyPolls; ++polls) ASSERT_EQ(ibv_poll_cq(id->recv_cq, 1, &wc), 0);
                 const auto last_poll = Clock::now();
                 peer.meet();
                 await_end(peer, id);
                 quickest = std::min(quickest, Clock::now() - last_poll);
                 MUST(rdma_disconnect(id));
               }
               EXPECT_EQ(quickest >= 100ms, is_held_back);
             },
             [&](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               for (int tried = 0; tried < tries; ++tried) {
                 rdma_cm_id* id = peer.connect_to(port);
                 peer.meet();
                 Request{IBV_WR_SEND}.post(id->qp);
                 ASSERT_EQ(next_completion(id->send_cq).status, IBV_WC_SUCCESS);
                 MUST(rdma_disconnect(id));
                 peer.expect(RDMA_CM_EVENT_DISCONNECTED);
               }
             }});
}

void take_event_then_completion(Peer& peer, rdma_cm_id* id) {
  peer.expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(next_completion(id->recv_cq).status, IBV_WC_SUCCESS);
}

constexpr const char* kOnlyOnWire = "in shared memory, a DREQ is never held back";
constexpr const char* kTooSlowToSpin = "in an emulator, a poll of the wire takes too long to count as spinning";

TEST_F(Allowances, ByDefaultADisconnectWaitsForAPollerThatHasLostItsCore) {
  if (!is_on_wire()) GTEST_SKIP() << kOnlyOnWire;
  if (is_emulated()) GTEST_SKIP() << kTooSlowToSpin;
  disconnect_from_a_poller(1, true, take_event_then_completion);
}

TEST_F(Allowances, TheDisconnectWaitEndsWhenTheCompletionIsTaken) {
  if (!is_on_wire()) GTEST_SKIP() << kOnlyOnWire;
  if (is_emulated()) GTEST_SKIP() << kTooSlowToSpin;
  set("cm_disconnect_wait_ms=60000");
  disconnect_from_a_poller(1, true, [](Peer& peer, rdma_cm_id* id) {
    EXPECT_FALSE(is_readable(peer.channel->fd, 300ms));
    EXPECT_EQ(next_completion(id->recv_cq).status, IBV_WC_SUCCESS);
    peer.expect(RDMA_CM_EVENT_DISCONNECTED);
  });
}

TEST_F(Allowances, WithoutTheDisconnectWaitTheEventOvertakesTheLastCompletion) {
  if (!is_on_wire()) GTEST_SKIP() << kOnlyOnWire;
  set("cm_disconnect_wait_ms=0");
  disconnect_from_a_poller(kTries, false, take_event_then_completion);
}

}  // namespace
}  // namespace uroce::test
