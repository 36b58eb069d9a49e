// Two hosts with a router between them, and what its ICMP errors tell.
#include "cm/peer.h"
#include "support/surroundings.h"

namespace uroce::test {
namespace {

struct Family {
  uint8_t gid_index;
  std::string peer;
  std::string nowhere;  // The router has no route to it.
  std::string route_to_peer;
};
const std::array<Family, 2> kFamilies{{{1, "192.0.2.2", "192.0.2.99", "192.0.2.2/32 via 192.0.2.254 dev net0 onlink"},
                                       {2, "2001:db8::2", "2001:db8::99", "2001:db8::2/128 via fe80::fe dev net0"}}};

void write_and_expect(const Family& family, const QpOptions& options, ibv_wc_status status,
                      const std::string& words = "") {
  run_sides({[&](Side& side) {
               side.gid_index = family.gid_index;
               side.hop_limit = 1;  // As ibv_rc_pingpong has it.
               const Link link = link_up(side, options, 1);
               Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kLinkBytes)}, link.remote}.post(link.qp);
               link.expect_completion(status);
               if (!words.empty()) {
                 side.expect_explained("no-answer");
                 EXPECT_THAT(explanations(), testing::ContainsRegex("got no answer[^\n]*" + words));
               }
             },
             [&](Side& side) {
               side.gid_index = family.gid_index;
               side.hop_limit = 1;
               link_up(side, options, 2);
             }});
}

void connect_and_expect(const std::string& address, rdma_cm_event_type event, int status, const std::string& rule,
                        const std::string& words) {
  run_peers({[&](Peer& peer) {
    rdma_cm_id* id = peer.resolved(7000, RDMA_PS_TCP, address);
    add_qp(id);
    MUST(rdma_connect(id, nullptr));
    peer.expect(event, status, 10s);  // Its retries would take 17 s.
    expect_cm_explained(rule, words);
  }});
}

TEST(Routers, AHostWithNoRoceRejectsAConnectionAtOnce) {
  for (const Family& family : kFamilies) {
    kill_port_holders();
    connect_and_expect(family.peer, RDMA_CM_EVENT_REJECTED, 8, "cm-no-listener", "UDP port 4791 is closed");
  }
}

TEST(Routers, AHostWithNoRouteIsUnreachableAtOnce) {
  for (const Family& family : kFamilies)
    connect_and_expect(family.nowhere, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, "cm-unreachable",
                       "says that it cannot reach");
}

TEST(Routers, TheHopLimitIsTheRoutesAndNotTheProgramsAndItsEndIsExplained) {
  for (const Family& family : kFamilies) {
    write_and_expect(family, {}, IBV_WC_SUCCESS);
    shell("ip route add " + family.route_to_peer + " hoplimit 1");
    write_and_expect(family, {.timeout = 10}, IBV_WC_RETRY_EXC_ERR, "the hop limit ran out");
    shell("ip route del " + family.route_to_peer);
  }
}

TEST(Routers, ALinkThatIsTooNarrowForThePathMtuIsExplained) {
  shell("nsenter --net=$ROUTER ip link set to2 mtu 1500");
  for (const Family& family : kFamilies) {
    write_and_expect(family, {.mtu = IBV_MTU_4096, .timeout = 10}, IBV_WC_RETRY_EXC_ERR,
                     "packets of at most 1500 bytes");
    write_and_expect(family, {.mtu = IBV_MTU_1024}, IBV_WC_SUCCESS);
  }
}

// A card goes on for as long as its retries last, so the peer may yet start.
TEST(Routers, AClosedPortIsExplainedOnlyWhenARequestGivesUp) {
  kill_port_holders();
  alone([](Side& side) {
    ibv_qp* qp = side.new_qp();
    side.connect(qp, {{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 2}}, 0x10001, 0});
    Request{IBV_WR_SEND}.post(qp);
    side.expect_no_completion();
    EXPECT_EQ(explanations(), "");
    side.expect_completion(IBV_WC_RETRY_EXC_ERR);
    side.expect_explained("no-answer", "192.0.2.2 says that UDP port 4791 is closed");
  });
}

}  // namespace
}  // namespace uroce::test
