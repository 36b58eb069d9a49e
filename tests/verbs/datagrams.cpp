// UD, with its header, keys and multicast.
#include <arpa/inet.h>

#include <cstring>
#include <thread>

#include "support/side.h"

namespace uroce::test {
namespace {

const QpOptions kUd{.type = IBV_QPT_UD};

uint32_t mtu_of(const Side& side) {
  ibv_port_attr port{};
  MUST(ibv_query_port(side.context, side.port, &port));
  return 128U << port.active_mtu;
}

void send_and_complete(Link& link, Request request) {
  request.post(link.qp);
  link.expect_completion();
}

TEST(Datagrams, CarryTheNetworkHeaderAndCanBeAnsweredFromIt) {
  for (const uint8_t gid_index : {1, 2}) {
    const auto on_gid = [&](uint64_t seed, const LinkBody& body) {
      return [=](Side& side) {
        side.gid_index = gid_index;
        Link link = link_up(side, kUd, seed);
        receive(link.qp, {link.local.sge(kPage, 2 * kPage)});
        link.meet();
        body(link);
      };
    };
    run_sides({on_gid(1,
                      [](Link& link) {
                        Request{IBV_WR_SEND_WITH_IMM, {link.local.sge(0, mtu_of(link))}}
                            .to(link.ah, link.peer.qpn)
                            .immediate(7)
                            .flags(0)
                            .post(link.qp);
                        EXPECT_EQ(link.expect_completion().byte_len, kGrhBytes + 5);
                        EXPECT_EQ(link.local.copy(kPage + kGrhBytes, 5), pattern(2, 5));
                      }),
               on_gid(2, [&](Link& link) {
                 ibv_wc wc = link.expect_completion();
                 EXPECT_EQ(std::tuple(wc.byte_len, wc.src_qp, wc.imm_data),
                           std::tuple(kGrhBytes + mtu_of(link), link.peer.qpn, 7U));
                 EXPECT_EQ(wc.wc_flags & (IBV_WC_GRH | IBV_WC_WITH_IMM), unsigned{IBV_WC_GRH | IBV_WC_WITH_IMM});
                 EXPECT_TRUE(holds(link.local.copy(kPage + kGrhBytes, mtu_of(link)), pattern(1, mtu_of(link))));
                 const ibv_gid own = link.address_of(link.qp).gid;
                 const size_t size = gid_index == 1 ? 4 : 16;  // In both versions the two addresses come last.
                 EXPECT_EQ(link.local.copy(kPage + kGrhBytes - 2 * size, size),
                           Bytes(link.peer.gid.raw + 16 - size, link.peer.gid.raw + 16));
                 EXPECT_EQ(link.local.copy(kPage + kGrhBytes - size, size), Bytes(own.raw + 16 - size, own.raw + 16));
                 ibv_ah* back = MUST(ibv_create_ah_from_wc(
                     link.pd, &wc, reinterpret_cast<ibv_grh*>(&link.local.bytes[kPage]), link.port));
                 send_and_complete(link, Request{IBV_WR_SEND, {link.local.sge(0, 5)}}.to(back, wc.src_qp));
               })});
  }
}

TEST(Datagrams, LongerThanTheMtuFailAtTheSender) {
  run_link(
      kUd,
      [](Link& link) {
        link.datagram({link.local.sge(0, mtu_of(link) + 1)}).post(link.qp);
        link.expect_completion(IBV_WC_LOC_LEN_ERR);
        link.expect_explained("datagram-length");
      },
      passive);
}

TEST(Datagrams, NeedFortyMoreBytesOfReceive) {
  run_link(
      kUd,
      [](Link& link) {
        link.meet();
        send_and_complete(link, link.datagram({link.local.sge(0, 100)}));
      },
      [](Link& link) {
        receive(link.qp, {link.local.sge(0, 139)});
        link.meet();
        link.expect_completion(IBV_WC_LOC_LEN_ERR);
      });
}

TEST(Datagrams, AreDroppedWithoutAReceiveAQpOrTheQkey) {
  run_link(
      kUd,
      [](Link& link) {
        send_and_complete(link, link.datagram({link.local.sge(0, 1)}));
        link.expect_no_event();
        link.meet();
        link.meet();
        send_and_complete(link, link.datagram({link.local.sge(0, 2)}).to(link.ah, link.peer.qpn ^ 0x4000));
        send_and_complete(link, link.datagram({link.local.sge(0, 3)}).to(link.ah, link.peer.qpn, kQkey + 1));
        send_and_complete(
            link,
            link.datagram({link.local.sge(0, 4)}).to(link.ah, link.peer.qpn, 0x8000'0000));  // Means the QP's own.
      },
      [](Link& link) {
        const auto violations = [&] {
          ibv_port_attr port{};
          MUST(ibv_query_port(link.context, link.port, &port));
          return port.qkey_viol_cntr;
        };
        const uint32_t before = violations();
        link.meet();
        receive(link.qp, {link.local.sge(0, 100)});
        link.meet();
        EXPECT_EQ(link.expect_completion().byte_len, kGrhBytes + 4);
        EXPECT_EQ(violations(), before + 1);
      });
}

// uroce's table: the default partition in full and limited, then other partitions.
TEST(Datagrams, CrossOnlyWithinAPartitionThatHasAFullMember) {
  for (const auto& [from, to, arrives] : {std::tuple{0, 1, true}, {1, 1, false}, {2, 3, false}, {2, 2, true}}) {
    const auto member = [](int index) {
      return QpOptions{.type = IBV_QPT_UD, .pkey_index = static_cast<uint16_t>(index)};
    };
    run_configured({{"UROCE_SET", "max_pkeys=4"}}, {[&, from = from](Side& side) {
                                                      Link link = link_up(side, member(from), 1);
                                                      link.meet();
                                                      send_and_complete(link, link.datagram({}));
                                                    },
                                                    [&, to = to, arrives = arrives](Side& side) {
                                                      const Link link = link_up(side, member(to), 2);
                                                      receive(link.qp, {link.local.sge(0, 64)});
                                                      link.meet();
                                                      ibv_port_attr port{};
                                                      if (arrives) link.expect_completion();
                                                      EXPECT_TRUE(eventually([&] {
                                                        return ibv_query_port(link.context, 1, &port) == 0 &&
                                                               port.bad_pkey_cntr == (arrives ? 0U : 1U);
                                                      }));
                                                      link.expect_no_completion();
                                                    }});
  }
}

TEST(Datagrams, FromManySendersCompleteInTheOrderOfTheReceives) {
  constexpr uint64_t kEach = 60;
  constexpr int kRounds = 20;
  constexpr size_t kSize = 128;
  const QpOptions options{.type = IBV_QPT_UD, .cap = {kEach, 3 * kEach, 1, 1, 0}};
  const auto sender = [&](Side& side) {
    ibv_qp* qp = side.connected_qp(options);
    const auto target = side.hear<QpAddress>();
    ibv_ah* ah = side.new_ah(target.gid);
    const Buffer data = side.buffer(kSize);
    data.put(0, pattern(qp->qp_num, kSize));
    for (int round = 0; round < kRounds; ++round) {
      side.hear<char>();
      for (uint64_t i = 0; i < kEach; ++i)
        Request{IBV_WR_SEND, {data.sge(0, kSize - kGrhBytes)}}.to(ah, target.qpn).post(qp);
      for (uint64_t i = 0; i < kEach; ++i) side.expect_completion();
    }
  };
  run_sides({[&](Side& side) {
               ibv_qp* qp = side.connected_qp(options, 0);
               for (size_t line = 1; line < 3; ++line) side.connected_qp(options, line);
               const Buffer inbox = side.buffer(3 * kEach * kSize);
               for (size_t line = 0; line < 3; ++line) side.tell(side.address_of(qp), line);
               for (int round = 0; round < kRounds; ++round) {
                 for (uint64_t i = 0; i < 3 * kEach; ++i) receive(qp, {inbox.sge(i * kSize, kSize)}, i);
                 for (size_t line = 0; line < 3; ++line) side.tell('g', line);
                 for (uint64_t i = 0; i < 3 * kEach; ++i) {
                   const ibv_wc wc = side.expect_completion(IBV_WC_SUCCESS, i);
                   ASSERT_EQ(inbox.copy(i * kSize + kGrhBytes, kSize - kGrhBytes),
                             pattern(wc.src_qp, kSize - kGrhBytes));
                 }
               }
             },
             sender, sender, sender});
}

// As librdmacm writes an IPv4 group. It serves as an IPv6 one too.
ibv_gid group(uint8_t number) { return {{0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, 1, 1, number}}; }

TEST(Datagrams, ToAGroupReachEachMemberOnce) {
  const ibv_gid ours = group(getpid() % 200);
  const auto member = [&](Side& side) {
    ibv_qp* qp = side.new_qp(kUd);
    side.connect(qp, {});
    const Buffer inbox = side.buffer(100);
    for (int i = 0; i < 4; ++i) receive(qp, {inbox.sge(0, 100)});
    side.meet();
    for (int i = 0; i < 2; ++i) MUST(ibv_attach_mcast(qp, &ours, 0xc001));
    side.meet();
    EXPECT_EQ(side.expect_completion().byte_len, kGrhBytes + 9);
    EXPECT_EQ(inbox.copy(kGrhBytes, 9), pattern(1, 9));
    EXPECT_EQ(ibv_destroy_qp(qp), EBUSY);
    MUST(ibv_detach_mcast(qp, &ours, 0xc001));
    EXPECT_EQ(ibv_detach_mcast(qp, &ours, 0xc001), EINVAL);
    side.meet();
    side.meet();
    side.expect_no_completion();
    EXPECT_EQ(ibv_destroy_qp(qp), 0);
  };
  run_sides({[&](Side& side) {
               ibv_qp* qp = side.new_qp(kUd);
               side.connect(qp, {});
               const Buffer data = side.buffer(9);
               data.put(0, pattern(1, 9));
               ibv_ah* ah = side.new_ah(ours);
               for (int step = 0; step < 3;
                    ++step) {  // Before they join, while they are members, and after they leave.
                 Request{IBV_WR_SEND, {data.sge(0, 9)}}.to(ah, 0xff'ffff).post(qp);
                 side.expect_completion();
                 side.expect_no_event();
                 for (int meetings = step == 0 ? 2 : 1; meetings > 0; --meetings) side.meet(0), side.meet(1);
               }
             },
             member, member});
}

TEST(Datagrams, GroupsAndMembersReachTheirLimits) {
  run_configured({{"UROCE_SET", "max_mcast_grp=2,max_mcast_qp_attach=2"}}, {[](Side& side) {
                   const auto attach = [&](const ibv_gid& gid, ibv_qp_type type = IBV_QPT_UD) {
                     return ibv_attach_mcast(side.new_qp({.type = type}), &gid, 0);
                   };
                   EXPECT_EQ(attach(group(1), IBV_QPT_RC), EINVAL);
                   EXPECT_EQ(attach(ibv_gid{}), EINVAL);
                   EXPECT_THAT((std::array{attach(group(1)), attach(group(1)), attach(group(1)), attach(group(2)),
                                           attach(group(3))}),
                               testing::ElementsAre(0, 0, ENOMEM, 0, ENOMEM));
                 }});
}

}  // namespace
}  // namespace uroce::test
