// Peers that die, are silent or fork, and a long life.
#include <malloc.h>
#include <sys/wait.h>

#include <fstream>
#include <thread>

#include "peer.h"
#include "support/surroundings.h"

namespace uroce::test {
namespace {

TEST(Lives, AKilledPeerIsDisconnectedWithinASecondEvenIfItHasAChild) {
  for (const bool server_dies : {true, false}) {
    const auto live = [](Peer& peer, bool dies) {
      peer.meet();
      if (dies && fork() == 0) {
        std::this_thread::sleep_for(1500ms);
        _exit(0);
      }
      if (dies) raise(SIGKILL);
      peer.expect(RDMA_CM_EVENT_DISCONNECTED, 0, 1s);
    };
    run_peers({[&](Peer& peer) {
                 peer.listener();
                 peer.accept_one();
                 live(peer, server_dies);
               },
               [&](Peer& peer) {
                 peer.connect_to(peer.hear<uint16_t>());
                 live(peer, !server_dies);
               }});
  }
}

TEST(Lives, AThreadThatIsWokenAsItsChannelIsDestroyedGoesOnWaiting) {
  run_peers({[](Peer& peer) {
    rdma_event_channel* channel = MUST(rdma_create_event_channel());
    const int counter = dup(channel->fd);
    static std::atomic<bool> returned = false;
    std::thread{[channel] {
      rdma_cm_event* event = nullptr;
      rdma_get_cm_event(channel, &event);
      returned = true;
    }}.detach();
    std::this_thread::sleep_for(200ms);
    rdma_destroy_event_channel(channel);
    const uint64_t late_wake_up = 1;
    EXPECT_EQ(write(counter, &late_wake_up, sizeof late_wake_up), 8);
    peer.expect_quiet();
    EXPECT_FALSE(returned);
  }});
}

TEST(Lives, AServerThatDiesBeforeAnsweringRejects) {
  run_peers({[](Peer& peer) {
               peer.listener();
               peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
               raise(SIGKILL);
             },
             [](Peer& peer) {
               rdma_cm_id* id = peer.resolved(peer.hear<uint16_t>());
               add_qp(id);
               MUST(rdma_connect(id, nullptr));
               peer.expect(RDMA_CM_EVENT_REJECTED, 28);
             }});
}

TEST(Lives, ASilentHostIsUnreachableButASlowProgramIsNot) {
  if (!is_on_two_hosts()) GTEST_SKIP() << "this host is never silent";
  shell("nsenter --net=$HOST_B ip neighbour replace 192.0.2.77 lladdr 02:00:00:00:00:77 dev net0");
  run_peers({[](Peer& peer) {
               peer.listener();
               ASSERT_TRUE(is_readable(peer.channel->fd, kPatience));
               peer.meet();
               peer.accept_one();
             },
             [](Peer& peer) {
               for (const auto& [address, port] :
                    {std::pair{server_address(), peer.hear<uint16_t>()}, {"192.0.2.77", 7000}}) {
                 rdma_cm_id* id = peer.resolved(port, RDMA_PS_TCP, address);
                 add_qp(id);
                 MUST(rdma_connect(id, nullptr));
               }
               peer.expect(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, 100s);
               expect_cm_explained("cm-unreachable", "192.0.2.77:7000 did not answer 16 tries of a REQ");
               peer.meet();
               peer.expect(RDMA_CM_EVENT_ESTABLISHED);
             }});
}

struct Footprint {
  long descriptors = footprint().first;
  long mappings = 0;
  long resident_bytes = 0;
  long heap_bytes = static_cast<long>(mallinfo2().uordblks);

  Footprint() {
    std::ifstream maps{"/proc/self/maps"};
    mappings = std::count(std::istreambuf_iterator<char>{maps}, {}, '\n');
    std::ifstream{"/proc/self/statm"} >> resident_bytes >> resident_bytes;
    resident_bytes *= kPage;
  }
};

// Numbers rest before they are reused, so the first rounds still touch new parts of the tables.
void expect_flat(const std::function<void()>& round) {
  const auto after = [&](int rounds) {
    for (int done = 0; done < rounds; ++done) round();
    std::this_thread::sleep_for(700ms);  // Time-wait.
    return Footprint{};
  };
  const Footprint early = after(4000);
  const Footprint late = after(10'000);
  EXPECT_EQ(late.descriptors, early.descriptors);
  EXPECT_LE(late.mappings, early.mappings + 2);
  EXPECT_LT(late.heap_bytes - early.heap_bytes, 64 << 10);
  EXPECT_LT(late.resident_bytes - early.resident_bytes, 1 << 20);
}

TEST(Lives, TenThousandConnectionsLeaveNothingBehind) {
  if (is_sanitized()) GTEST_SKIP() << "the sanitizer holds on to freed memory";
  if (is_emulated()) GTEST_SKIP() << "in an emulator they take longer than a process may live";
  const auto finish = [](rdma_cm_id* id, ibv_mr* mr) {
    MUST(rdma_dereg_mr(mr));
    rdma_destroy_qp(id);
    MUST(rdma_destroy_id(id));
  };
  run_peers({[&](Peer& peer) {
               peer.listener();
               uint64_t word = 0;
               uint64_t rounds = 0;
               expect_flat([&] {
                 rdma_cm_id* id = peer.accept_one();
                 ibv_mr* mr = MUST(rdma_reg_write(id, &word, sizeof word));
                 peer.tell(Remote{reinterpret_cast<uintptr_t>(&word), mr->rkey});
                 peer.expect(RDMA_CM_EVENT_DISCONNECTED);
                 ASSERT_EQ(std::atomic_ref{word}.load(), ++rounds);
                 MUST(rdma_disconnect(id));
                 finish(id, mr);
               });
             },
             [&](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               uint64_t rounds = 0;
               expect_flat([&] {
                 rdma_cm_id* id = peer.connect_to(port);
                 ibv_mr* mr = MUST(rdma_reg_msgs(id, &++rounds, sizeof rounds));
                 const auto remote = peer.hear<Remote>();
                 MUST(rdma_post_write(id, nullptr, &rounds, sizeof rounds, mr, 0, remote.address, remote.rkey));
                 ibv_wc wc{};
                 ASSERT_EQ(rdma_get_send_comp(id, &wc), 1);
                 MUST(rdma_disconnect(id));
                 peer.expect(RDMA_CM_EVENT_DISCONNECTED);
                 finish(id, mr);
               });
             }});
}

}  // namespace
}  // namespace uroce::test
