// What is particular to two hosts: the interface's changes, mixed transports and the port's holder.
#include <cstring>
#include <set>

#include "support/side.h"
#include "support/surroundings.h"
#include "wire/counters.h"

namespace uroce::test {
namespace {

void exchange(const Link& link) {
  link.local.put(0, Bytes(64));
  Request{IBV_WR_RDMA_READ, {link.local.sge(0, 64)}, link.remote + kPage}.post(link.qp);
  link.expect_completion();
  const Bytes theirs = pattern(2, kPage + 64);
  EXPECT_EQ(link.local.copy(0, 64), Bytes(theirs.begin() + kPage, theirs.end()));
}

std::vector<ibv_gid_entry> gids_ending_in(const Side& side, uint8_t last_byte) {
  std::vector<ibv_gid_entry> table(64);
  table.resize(ibv_query_gid_table(side.context, table.data(), table.size(), 0));
  std::erase_if(table, [&](const ibv_gid_entry& entry) { return entry.gid.raw[15] != last_byte; });
  return table;
}

TEST(Hosts, TheGidTableAndTheMtuFollowTheInterface) {
  alone([](Side& side) {
    const auto mtu = [&] {
      ibv_port_attr port{};
      MUST(ibv_query_port(side.context, 1, &port));
      return port.active_mtu;
    };
    EXPECT_EQ(mtu(), IBV_MTU_1024);
    EXPECT_EQ(gids_ending_in(side, 1).size(), 7U);  // Three addresses in two versions, and IPv4 at both 1 and 3.
    shell("ip address add 192.0.2.77/24 dev net0");
    EXPECT_EQ(side.expect_event(IBV_EVENT_GID_CHANGE).element.port_num, 1);
    const auto added = gids_ending_in(side, 77);
    ASSERT_EQ(added.size(), 2U);
    shell("ip address del 192.0.2.77/24 dev net0 && ip link set net0 mtu 9000");
    side.expect_event(IBV_EVENT_GID_CHANGE);
    ibv_ah_attr path = side.path_to(added[0].gid);
    path.grh.sgid_index = added[0].gid_index;
    EXPECT_EQ(refusal(ibv_create_ah(side.pd, &path)), EINVAL);
    side.expect_explained("gid-index", "is empty");
    EXPECT_TRUE(eventually([&] { return mtu() == IBV_MTU_4096; }));
    shell("ip link set net0 mtu 1500");
  });
}

TEST(Hosts, AnAddressComesBackAtAnotherIndexWhileAQpHoldsItsOld) {
  run_configured({{"UROCE_PROFILE", "irdma"}}, {[](Side& side) {
                   const auto change = [&](const std::string& how) {
                     shell("ip address " + how + " 192.0.2.78/24 dev net0");
                     side.expect_event(IBV_EVENT_GID_CHANGE);
                     return gids_ending_in(side, 78);
                   };
                   const ibv_gid_entry first = change("add").at(0);
                   change("del");
                   EXPECT_EQ(change("add").at(0).gid_index, first.gid_index);
                   side.gid_index = first.gid_index;
                   ibv_qp* qp = side.new_qp();
                   side.connect(qp, side.address_of(qp));
                   change("del");
                   for (const ibv_gid_entry& entry : change("add")) EXPECT_NE(entry.gid_index, first.gid_index);
                   ibv_ah_attr path = side.path_to(first.gid);
                   EXPECT_EQ(refusal(ibv_create_ah(side.pd, &path)), ENODATA);
                   side.expect_explained("gid-index", "has come back, moved to GID");
                   change("del");
                 }});
}

TEST(Hosts, ARoceV1AddressNeedsANeighbourThatAnswers) {
  alone([](Side& side) {
    const auto own = gids_ending_in(side, 1);
    const auto v1 = std::ranges::find_if(own, [](const ibv_gid_entry& entry) {
      return entry.gid_type == IBV_GID_TYPE_ROCE_V1 && entry.gid.raw[12] == 192;
    });
    ASSERT_NE(v1, own.end());
    ibv_ah_attr path = side.path_to(v1->gid);
    path.grh.sgid_index = v1->gid_index;
    path.grh.dgid.raw[15] = 99;
    EXPECT_EQ(refusal(ibv_create_ah(side.pd, &path)), ETIMEDOUT);
    side.expect_explained("wire-neighbour", "192.0.2.99");
  });
}

TEST(Hosts, ARequesterIsToldThatOnlyTheOtherHostKnowsTheReason) {
  run_link(
      {},
      [](Link& link) {
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote + kLinkBytes}.post(link.qp);
        link.expect_completion(IBV_WC_REM_ACCESS_ERR);
        EXPECT_THAT(explanations(), testing::HasSubstr("[remote-error]"));
      },
      passive);
}

TEST(Hosts, APortFollowsItsCarrierAndAPatientQpSurvives) {
  run_link(
      {.timeout = 20},
      [](Link& link) {
        link.meet();
        link.expect_event(IBV_EVENT_PORT_ERR);
        ibv_port_attr port{};
        MUST(ibv_query_port(link.context, 1, &port));
        EXPECT_EQ(port.state, IBV_PORT_DOWN);
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
        link.expect_no_completion();
        link.meet();
        link.expect_event(IBV_EVENT_PORT_ACTIVE);
        link.expect_completion();
      },
      [](Link& link) {
        shell("echo 1 >/proc/sys/net/ipv6/conf/net0/keep_addr_on_down && ip link set net0 down");
        link.meet();
        link.meet();
        shell("ip link set net0 up && ip address replace fe80::2/64 dev net0 nodad");
      });
}

TEST(Hosts, EachHasItsOwnGuidsAndSoHasEachDevice) {
  const auto guids = [] {
    ibv_device** devices = MUST(ibv_get_device_list(nullptr));
    return std::array{ibv_get_device_guid(devices[0]), ibv_get_device_guid(devices[1])};
  };
  const auto tell = [&](Side& side) { side.tell(guids()); };
  run_configured({{"UROCE_DEVICES", "2"}}, {[&](Side& side) {
                                              const auto ours = guids();
                                              const auto theirs = side.hear<decltype(guids())>(0);
                                              EXPECT_EQ((std::set{ours[0], ours[1], theirs[0], theirs[1]}).size(), 4U);
                                              EXPECT_EQ(side.hear<decltype(guids())>(1), ours);
                                            },
                                            tell, tell});
}

TEST(Hosts, ItIsSaidWhenPacketsWereAskedForAndCannotBeHad) {
  run_configured({{"UROCE_TRANSPORT", "wire"}}, {[](Side& side) {
                   side.gid_index = 5;  // RoCE v1.
                   ibv_qp* qp = side.new_qp();
                   side.connect(qp, side.address_of(qp));
                   side.expect_explained("wire-not-taken", "RoCE v1 within one host");
                 }});
}

TEST(Hosts, NoRouteIsExplained) {
  alone([](Side& side) {
    ibv_ah_attr path = side.path_to({{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 198, 51, 100, 1}});
    EXPECT_EQ(refusal(ibv_create_ah(side.pd, &path)), ENETUNREACH);
    side.expect_explained("wire-route", "198.51.100.1");
  });
}

TEST(Hosts, WithoutNetdevNothingLeavesAndItIsExplained) {
  run_configured(
      {{"UROCE_NETDEV", ""}}, {[](Side& side) {
        ibv_qp* qp = side.new_qp();
        side.connect(qp, {{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 2}}, 0x10001, 0}, {.timeout = 5});
        Request{IBV_WR_SEND}.post(qp);
        side.expect_completion(IBV_WC_RETRY_EXC_ERR);
        side.expect_explained("peer-address", "--netdev");
      }});
}

// The second process is on the other host, and the third on ours.
TEST(Hosts, OneSrqAndCqServeTheWireAndSharedMemoryAtOnce) {
  constexpr uint32_t kEach = 500;
  constexpr size_t kSize = 5000;
  const auto sender = [&](Side& side) {
    ibv_qp* qp = side.connected_qp();
    const Buffer data = side.buffer(kSize);
    for (uint32_t i = 0; i < kEach; ++i) {
      data.put(0, pattern(i, kSize));
      Request{IBV_WR_SEND, {data.sge(0, kSize)}}.post(qp);
      side.expect_completion();
    }
    side.tell(counter("packets_sent"));
  };
  run_sides({[&](Side& side) {
               ibv_srq* srq = side.new_srq(4);
               for (size_t line = 0; line < 2; ++line) side.connected_qp({.srq = srq, .rnr_timer = 1}, line);
               const Buffer inbox = side.buffer(4 * kSize);
               for (size_t slot = 0; slot < 4; ++slot) receive(srq, {inbox.sge(slot * kSize, kSize)}, slot);
               std::map<uint32_t, uint32_t> counts;
               for (uint32_t i = 0; i < 2 * kEach; ++i) {
                 const ibv_wc wc = side.expect_completion();
                 ASSERT_TRUE(holds(inbox.copy(wc.wr_id * kSize, kSize), pattern(counts[wc.qp_num]++, kSize)));
                 receive(srq, {inbox.sge(wc.wr_id * kSize, kSize)}, wc.wr_id);
               }
               EXPECT_GE(side.hear<uint64_t>(0), kEach * 5);
               EXPECT_EQ(side.hear<uint64_t>(1), 0U);
             },
             sender, sender});
}

TEST(Hosts, TrafficGoesOnAfterThePortsHoldersAreKilled) {
  run_link(
      {},
      [](Link& link) {
        exchange(link);
        EXPECT_GE(kill_port_holders(), 2U);
        link.expect_no_completion();
        exchange(link);
      },
      passive);
}

TEST(Hosts, TheTrafficClassTheFlowLabelAndTheRoutesHopLimitReachTheHeader) {
  for (const uint8_t gid_index : {1, 2}) {
    const QpOptions options{.type = IBV_QPT_UD};
    run_sides(
        {[&](Side& side) {
           side.gid_index = gid_index;
           const Link link = link_up(side, options, 1);
           ibv_ah_attr path = side.path_to(link.peer.gid);
           path.grh.traffic_class = 0x68, path.grh.hop_limit = 9, path.grh.flow_label = 0x12345;
           link.meet();
           link.datagram({}).to(MUST(ibv_create_ah(side.pd, &path)), link.peer.qpn).post(link.qp);
         },
         [&](Side& side) {
           side.gid_index = gid_index;
           const Link link = link_up(side, options, 2);
           receive(link.qp, {link.local.sge(0, 64)});
           link.meet();
           ibv_wc wc = link.expect_completion();
           ibv_ah_attr back{};
           MUST(ibv_init_ah_from_wc(side.context, 1, &wc, reinterpret_cast<ibv_grh*>(link.local.bytes.data()), &back));
           // The lowest two bits say that we take congestion marks.
           EXPECT_EQ(std::tuple(back.grh.traffic_class, back.grh.hop_limit, back.grh.flow_label),
                     std::tuple(0x6a, 64, gid_index == 1 ? 0U : 0x12345U));
         }});
  }
}

}  // namespace
}  // namespace uroce::test
