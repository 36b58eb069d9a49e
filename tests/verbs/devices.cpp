// Devices, ports and their tables.
#include <cstring>

#include "support/side.h"

namespace uroce::test {
namespace {

TEST(Devices, TablesEndWhereThePortSays) {
  alone([](Side& side) {
    ibv_port_attr port{};
    MUST(ibv_query_port(side.context, 1, &port));
    EXPECT_EQ(port.state, IBV_PORT_ACTIVE);
    EXPECT_GE(side.context->num_comp_vectors, 1);
    EXPECT_EQ(ibv_query_port(side.context, 0, &port), EINVAL);
    EXPECT_EQ(ibv_query_port(side.context, side.limits.phys_port_cnt + 1, &port), EINVAL);
    MUST(ibv_query_port(side.context, 1, &port));
    ibv_gid gid{};
    __be16 pkey = 0;
    EXPECT_EQ(ibv_query_gid(side.context, 1, port.gid_tbl_len - 1, &gid), 0);
    EXPECT_EQ(ibv_query_gid(side.context, 1, port.gid_tbl_len, &gid), -1);
    EXPECT_EQ(ibv_query_gid(side.context, 1, -1, &gid), -1);
    EXPECT_EQ(ibv_query_pkey(side.context, 1, port.pkey_tbl_len, &pkey), -1);
    EXPECT_EQ(ibv_query_pkey(side.context, 1, port.pkey_tbl_len - 1, &pkey), 0);
    EXPECT_EQ(ibv_get_pkey_index(side.context, 1, pkey), port.pkey_tbl_len - 1);
    EXPECT_EQ(ibv_get_pkey_index(side.context, 1, 0x3412), -1);
  });
}

TEST(Devices, TheThreeGidQueriesAgree) {
  alone([](Side& side) {
    std::vector<ibv_gid_entry> table(256);
    const ssize_t count = ibv_query_gid_table(side.context, table.data(), table.size(), 0);
    ASSERT_GE(count, 2);
    for (const ibv_gid_entry& listed : std::span{table}.first(count)) {
      ibv_gid_entry entry{};
      ibv_gid gid{};
      MUST(ibv_query_gid_ex(side.context, listed.port_num, listed.gid_index, &entry, 0));
      MUST(ibv_query_gid(side.context, listed.port_num, static_cast<int>(listed.gid_index), &gid));
      EXPECT_EQ(std::memcmp(&entry, &listed, sizeof entry), 0);
      EXPECT_EQ(std::memcmp(&gid, &listed.gid, sizeof gid), 0);
    }
    EXPECT_EQ(ibv_query_gid_ex(side.context, 1, 31, table.data(), 0), ENODATA);
    EXPECT_EQ(ibv_query_gid_table(side.context, table.data(), 1, 0), -EINVAL);
  });
}

void ping(Side& side) {
  const Link link = link_up(side, {}, 1);
  Request{IBV_WR_RDMA_READ, {link.local.sge(64, 64)}, link.remote}.post(link.qp);
  link.expect_completion();
  EXPECT_EQ(link.local.copy(64, 64), pattern(1, 64));
}

TEST(Devices, EachOfTheFirstFourGidsConnects) {
  const auto body = [](Side& side) {
    for (side.gid_index = 0; side.gid_index < 4; ++side.gid_index) ping(side);
    side.gid_index = 1;
    ibv_gid ipv6{};
    MUST(ibv_query_gid(side.context, 1, 2, &ipv6));
    ibv_ah_attr mixed = side.path_to(ipv6);
    EXPECT_EQ(refusal(ibv_create_ah(side.pd, &mixed)), EINVAL);
    side.expect_explained("gid-family");
  };
  run_configured({{"UROCE_PROFILE", "generic"}}, {body, body});
}

TEST(Devices, PortsOfDifferentDevicesHaveTheirOwnAddressesAndConnect) {
  if (is_on_two_hosts()) GTEST_SKIP() << "only the first port is on the network interface";
  const auto on = [](const char* device, uint8_t port) {
    return [=](Side& first) {
      setenv("TEST_DEVICE", device, 1);
      Side side{static_cast<const Lines&>(first)};
      side.port = port;
      EXPECT_EQ(side.limits.phys_port_cnt, 254);
      const QpAddress own = side.address_of(side.new_qp());
      EXPECT_NE(side.swap(own).gid.global.interface_id, own.gid.global.interface_id);
      EXPECT_NE(side.swap(side.limits.node_guid), side.limits.node_guid);
      ping(side);
    };
  };
  run_configured({{"UROCE_DEVICES", "3"}, {"UROCE_SET", "phys_port_cnt=254"}}, {on("uroce0", 7), on("uroce2", 254)});
}

TEST(Devices, WhatIsNotOfferedSaysSo) {
  run_configured({{"UROCE_SET", "max_srq=0"}}, {[](Side& side) {
                   ibv_srq_init_attr srq{nullptr, {1, 1, 0}};
                   ibv_qp_init_attr raw{nullptr, side.cq, side.cq, nullptr, {}, IBV_QPT_RAW_PACKET, 0};
                   ibv_flow_attr flow{};
                   EXPECT_EQ(refusal(ibv_create_srq(side.pd, &srq)), EOPNOTSUPP);
                   EXPECT_EQ(refusal(ibv_create_qp(side.pd, &raw)), EOPNOTSUPP);
                   EXPECT_EQ(refusal(ibv_create_flow(side.new_qp(), &flow)), EOPNOTSUPP);
                   EXPECT_EQ(side.limits.device_cap_flags & IBV_DEVICE_XRC, 0U);
                   for (const char* words : {"max_srq is 0", "RAW_PACKET", "ibv_create_flow returned EOPNOTSUPP"})
                     side.expect_explained("unsupported", words);
                 }});
}

}  // namespace
}  // namespace uroce::test
