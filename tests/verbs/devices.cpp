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

// Two devices of one process, and a QP of each with the same number.
struct Namesakes {
  std::vector<Side> sides;
  std::array<ibv_qp*, 2> qps{};
};

Namesakes find_namesakes(const Side& first, const QpOptions& options) {
  setenv("TEST_DEVICE", "uroce1", 1);
  Namesakes found{{first, Side{static_cast<const Lines&>(first)}}};
  std::map<uint32_t, ibv_qp*> of_first;
  for (int count = 0; count < 16; ++count) {
    ibv_qp* qp = first.new_qp(options);
    of_first[qp->qp_num] = qp;
  }
  for (int count = 0; count < 16; ++count) {
    ibv_qp* qp = found.sides[1].new_qp(options);
    if (of_first.contains(qp->qp_num)) return found.qps = {of_first[qp->qp_num], qp}, found;
  }
  throw std::runtime_error("the first 16 QPs of the two devices have no number in common");
}

TEST(Devices, EachHasItsOwnQpNumbersAndTheGidDecidesWhichIsMeant) {
  if (is_on_two_hosts()) GTEST_SKIP() << "only the first device is on the network interface";
  for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
    const QpOptions options{.type = type};
    const size_t skipped = type == IBV_QPT_UD ? kGrhBytes : 0;
    const SideBody receiver = [&](Side& first) {
      const auto [sides, qps] = find_namesakes(first, options);
      std::array<Buffer, 2> inboxes{};
      for (const size_t device : {0, 1}) {
        const Side& side = sides[device];
        side.connect(qps.at(device), side.swap(side.address_of(qps.at(device))), options);
        inboxes.at(device) = side.buffer(200);
        for (int count = 0; count < 2; ++count) receive(qps.at(device), {inboxes.at(device).sge(0, 200)});
      }
      const auto expect_message = [&, &sides = sides](size_t device, uint64_t seed) {
        first.tell(device);
        sides[device].expect_completion();
        EXPECT_EQ(inboxes.at(device).copy(skipped, 100), pattern(seed, 100));
      };
      expect_message(1, 0);
      sides[0].expect_no_completion();
      expect_message(0, 1);
      MUST(ibv_destroy_qp(qps[0]));
      expect_message(1, 2);
    };
    const SideBody sender = [&](Side& side) {
      std::array<ibv_qp*, 2> qps{};
      std::array<QpAddress, 2> peers{};
      for (const size_t device : {0, 1}) {
        qps.at(device) = side.new_qp(options);
        peers.at(device) = side.swap(side.address_of(qps.at(device)));
        side.connect(qps.at(device), peers.at(device), options);
      }
      const Buffer data = side.buffer(100);
      for (uint64_t seed = 0; seed < 3; ++seed) {
        const auto device = side.hear<size_t>();
        data.put(0, pattern(seed, 100));
        Request send{IBV_WR_SEND, {data.sge(0, 100)}};
        if (type == IBV_QPT_UD) send.to(side.new_ah(peers.at(device).gid), peers.at(device).qpn);
        send.post(qps.at(device));
        side.expect_completion();
      }
    };
    run_configured({{"UROCE_DEVICES", "2"}}, {receiver, sender});
  }
}

TEST(Devices, TwoQpsOfOneProcessWithTheSameNumberConnect) {
  if (is_on_two_hosts()) GTEST_SKIP() << "only the first device is on the network interface";
  run_configured(
      {{"UROCE_DEVICES", "2"}}, {[](Side& first) {
        const auto [sides, qps] = find_namesakes(first, {});
        const std::array buffers{sides[0].buffer(100), sides[1].buffer(100)};
        for (const size_t end : {0, 1}) sides[end].connect(qps.at(end), sides[1 - end].address_of(qps.at(1 - end)));
        for (const size_t end : {0, 1}) {
          buffers.at(end).put(0, pattern(end, 100));
          receive(qps.at(1 - end), {}, 2);
          Request{IBV_WR_RDMA_WRITE_WITH_IMM, {buffers.at(end).sge(0, 100)}, buffers.at(1 - end).remote()}.id(1).post(
              qps.at(end));
          sides[end].expect_completion(IBV_WC_SUCCESS, 1);
          sides[1 - end].expect_completion(IBV_WC_SUCCESS, 2);
          EXPECT_TRUE(holds(buffers.at(1 - end).bytes, pattern(end, 100)));
        }
      }});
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
