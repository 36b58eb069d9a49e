// What an EFA offers and refuses, and libefa's part in that.
#include <fstream>

#include "efa/endpoint.h"

namespace uroce::test {
namespace {

TEST(Device, LibefaHasEverySymbolAtItsVersion) {
  for (const auto& [version, names] :
       std::map<std::string, std::vector<std::string>>{{"EFA_1.0", {"create_driver_qp"}},
                                                       {"EFA_1.1", {"create_qp_ex", "query_ah", "query_device"}},
                                                       {"EFA_1.2", {"create_cq", "cq_from_ibv_cq_ex"}},
                                                       {"EFA_1.3", {"query_mr"}},
                                                       {"EFA_1.4", {"query_qp_wqs", "query_cq"}},
                                                       {"EFA_1.5", {"get_max_sq_depth", "get_max_rq_depth"}},
                                                       {"EFA_1.6", {"qp_from_ibv_qp_ex"}},
                                                       {"EFA_1.7", {"create_comp_cntr"}}}) {
    for (const std::string& name : names)
      EXPECT_NE(efa_symbol(("efadv_" + name).c_str(), version.c_str()), nullptr) << name;
  }
}

TEST(Device, LibefaDeclinesOtherNicsInSilence) {
  run_configured({{"UROCE_PROFILE", "mlx5"}}, {[](Side& side) {
                   efadv::DeviceAttr device{};
                   EXPECT_EQ(query_efa("efadv_query_device", "EFA_1.1", side.context, device), EOPNOTSUPP);
                   efadv::CqAttr ring{};
                   EXPECT_EQ(query_efa("efadv_query_cq", "EFA_1.4", side.cq, ring), EOPNOTSUPP);
                   efadv::RqDepthAttr depth{};
                   EXPECT_EQ(query_efa("efadv_get_max_rq_depth", "EFA_1.5", side.context, depth), -EOPNOTSUPP);
                   EXPECT_EQ(explanations(), "");
                 }});
}

TEST(Device, KeysChooseTheGeneration) {
  using namespace efadv;
  for (const auto& generation :
       std::map<std::string, uint32_t>{{"rdma_read=true", kRdmaRead | kRdmaWrite | kUnsolicitedWriteRecv},
                                       {"unsolicited_write_recv=false", kRdmaRead | kRdmaWrite},
                                       {"rdma_write=false", kRdmaRead},
                                       {"rdma_write=false,rdma_read=false", 0}}) {
    run_configured({{"UROCE_SET", generation.first.c_str()}}, {[caps = generation.second](Side& side) {
                     DeviceAttr attr{};
                     MUST(query_efa("efadv_query_device", "EFA_1.1", side.context, attr));
                     EXPECT_EQ(attr.device_caps, caps | kRnrRetry | kCqWithSgid);
                     const auto page = map_pages(kPage);
                     const auto error_for = [&](unsigned right) {
                       return refusal(ibv_reg_mr(side.pd, page.data(), kPage, IBV_ACCESS_LOCAL_WRITE | right));
                     };
                     EXPECT_EQ(error_for(IBV_ACCESS_REMOTE_READ), (caps & kRdmaRead) != 0 ? 0 : EOPNOTSUPP);
                     EXPECT_EQ(error_for(IBV_ACCESS_REMOTE_WRITE), (caps & kRdmaWrite) != 0 ? 0 : EOPNOTSUPP);
                     EXPECT_EQ(error_for(IBV_ACCESS_REMOTE_ATOMIC), EOPNOTSUPP);
                   }});
  }
}

TEST(Device, StructuresMayBeOlderOrNewer) {
  alone([](Side& side) {
    std::array<uint8_t, 64> answer{};
    answer.fill(0xff);
    EXPECT_EQ(query_efa("efadv_query_device", "EFA_1.1", side.context, answer, 23), EINVAL);
    MUST(query_efa("efadv_query_device", "EFA_1.1", side.context, answer, 24));
    EXPECT_EQ(answer[24], 0xff);
    MUST(query_efa("efadv_query_device", "EFA_1.1", side.context, answer));
    EXPECT_EQ(answer.back(), 0);

    ibv_qp_init_attr_ex attr{
        nullptr, side.cq, side.cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_DRIVER, 0, IBV_QP_INIT_ATTR_PD, side.pd};
    std::array<uint8_t, 64> efa_attr{};
    const auto error_for = [&](uint32_t inlen) {
      return refusal(call_efa<ibv_qp*>("efadv_create_qp_ex", "EFA_1.1", side.context, &attr, &efa_attr, inlen));
    };
    EXPECT_EQ(error_for(64), 0);
    efa_attr.back() = 1;
    EXPECT_EQ(error_for(64), EINVAL);
    EXPECT_EQ(error_for(12), 0);
    EXPECT_EQ(error_for(11), EINVAL);
  });
}

TEST(Device, TheDeepestQueuesCanBeHadAndNoDeeper) {
  alone([](Side& side) {
    efadv::SqDepthAttr sends{.flags = efadv::kDepthWithInlineWrite};
    efadv::RqDepthAttr receives{.max_recv_sge = 3};
    const auto deepest_send =
        static_cast<uint32_t>(query_efa("efadv_get_max_sq_depth", "EFA_1.5", side.context, sends));
    const auto deepest_receive =
        static_cast<uint32_t>(query_efa("efadv_get_max_rq_depth", "EFA_1.5", side.context, receives));
    EXPECT_EQ(std::pair(deepest_send, deepest_receive), std::pair(2048U, 10922U));
    const auto error_for = [&](ibv_qp_cap cap) {
      ibv_qp_init_attr_ex attr{nullptr, side.cq, side.cq, nullptr, cap, IBV_QPT_DRIVER, 0, IBV_QP_INIT_ATTR_PD,
                               side.pd};
      efadv::QpInitAttr efa_attr{.flags = efadv::kQpInlineWrite};
      return refusal(call_efa<ibv_qp*>("efadv_create_qp_ex", "EFA_1.1", side.context, &attr, &efa_attr,
                                       uint32_t{sizeof efa_attr}));
    };
    EXPECT_EQ(error_for({deepest_send, deepest_receive, 1, 3, 0}), 0);
    EXPECT_EQ(error_for({deepest_send + 1, 1, 1, 3, 0}), EINVAL);
    EXPECT_EQ(error_for({1, deepest_receive + 1, 1, 3, 0}), EINVAL);
  });
}

TEST(Device, HasNoneOfWhatRcProgramsNeed) {
  alone([](Side& side) {
    ibv_qp_init_attr attr{nullptr, side.cq, side.cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_RC};
    EXPECT_EQ(refusal(ibv_create_qp(side.pd, &attr)), EOPNOTSUPP);
    ibv_srq_init_attr srq{nullptr, {1, 1, 0}};
    EXPECT_EQ(refusal(ibv_create_srq(side.pd, &srq)), EOPNOTSUPP);
    EXPECT_EQ(refusal(ibv_alloc_mw(side.pd, IBV_MW_TYPE_1)), EOPNOTSUPP);
    EXPECT_EQ(ibv_req_notify_cq(side.cq, 1), EOPNOTSUPP);
    EXPECT_EQ(refusal(call_efa<void*>("efadv_create_comp_cntr", "EFA_1.7", side.context, nullptr, nullptr, 0U)),
              EOPNOTSUPP);
    attr.qp_type = IBV_QPT_DRIVER;
    ibv_qp* qp = MUST(call_efa<ibv_qp*>("efadv_create_driver_qp", "EFA_1.0", side.pd, &attr, efadv::kDriverTypeSrd));
    ibv_qp_attr change{.qp_state = IBV_QPS_INIT, .port_num = 1};
    EXPECT_EQ(ibv_modify_qp(qp, &change, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
              EOPNOTSUPP);
    expect_said("unsupported", {"no QPs of type 2 (RC); it has UD, SRD"});
  });
}

TEST(Device, TheInstanceIdIsMadeFromItsGuid) {
  alone([](Side& side) {
    std::string id;
    std::ifstream{"/sys/devices/virtual/dmi/id/board_asset_tag"} >> id;
    // Compared here, so that a failure does not print the machine's own.
    EXPECT_TRUE(id.size() == 19 && std::stoull(id.substr(3), nullptr, 16) == be64toh(side.limits.node_guid));
  });
}

}  // namespace
}  // namespace uroce::test
