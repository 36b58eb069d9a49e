// Each limit of each built-in profile: the limit is accepted, and one more is refused with that NIC's error.
#include "profiles/nics.h"

namespace uroce::test {
namespace {

using std::to_string;

INSTANTIATE_TEST_SUITE_P(Profiles, EachNic, testing::ValuesIn(kNics));

// Only with a small WQE does a queue of blocks reach max_qp_wr.
int try_deep_send_queue(const Side& side, uint32_t depth) {
  ibv_qp_init_attr_ex attr{nullptr, side.cq, side.cq, nullptr, {depth, 1, 1, 1, 0}, IBV_QPT_RC};
  attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  attr.pd = side.pd;
  attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
  const int error = refusal(ibv_create_qp_ex(side.context, &attr));
  return error == EOPNOTSUPP ? try_qp(side, attr.cap).error : error;
}

TEST_P(EachNic, SizesOfQueues) {
  under(GetParam().name, [](Side& side) {
    const Nic& nic = GetParam();
    const ibv_device_attr& limits = side.limits;
    for (const uint32_t more : {0, 1}) {
      const int expected = more == 0 ? 0 : EINVAL;
      const int if_too_deep = more == 0 ? 0 : nic.too_deep;
      EXPECT_EQ(try_deep_send_queue(side, limits.max_qp_wr + more), if_too_deep);
      EXPECT_EQ(try_qp(side, {1, limits.max_qp_wr + more, 1, 1, 0}).error, if_too_deep);
      EXPECT_EQ(try_qp(side, {1, 1, nic.send_sges + more, 1, 0}).error, expected);
      EXPECT_EQ(try_qp(side, {1, 1, 1, limits.max_sge + more, 0}).error, expected);
      const Created with_inline = try_qp(side, {1, 1, 1, 1, nic.inline_bytes + more});
      EXPECT_EQ(with_inline.error, nic.inline_bytes == 0 ? 0 : expected);
      EXPECT_TRUE(with_inline.error != 0 || with_inline.cap.max_inline_data == nic.inline_bytes);
      EXPECT_EQ(refusal(ibv_create_cq(side.context, limits.max_cqe + more, nullptr, nullptr, 0)), expected);
      EXPECT_EQ(refusal(ibv_create_cq(side.context, 1, nullptr, nullptr, side.context->num_comp_vectors - 1 + more)),
                expected);
      for (ibv_srq_init_attr srq :
           {ibv_srq_init_attr{nullptr, {limits.max_srq_wr + more, 1}}, {nullptr, {1, limits.max_srq_sge + more}}}) {
        EXPECT_EQ(refusal(ibv_create_srq(side.pd, &srq)), limits.max_srq == 0 ? EOPNOTSUPP : if_too_deep);
      }
    }
  });
}

TEST_P(EachNic, ReadDepthsAndTables) {
  under(GetParam().name, [](Side& side) {
    const ibv_port_attr port = port_of(side);
    const ibv_ah_attr path = side.path_to(side.address_of(side.new_qp()).gid);
    const bool checks_responder = std::string_view{GetParam().name} != "rxe";
    for (const int more : {0, 1}) {
      const int expected = more == 0 ? 0 : EINVAL;
      ibv_qp* qp = side.new_qp();
      EXPECT_EQ(try_rtr(side, qp, path, 0, side.limits.max_qp_rd_atom + more), checks_responder ? expected : 0);
      ibv_gid gid{};
      __be16 pkey = 0;
      EXPECT_EQ(ibv_query_gid(side.context, 1, port.gid_tbl_len - 1 + more, &gid), -more);
      EXPECT_EQ(ibv_query_pkey(side.context, 1, port.pkey_tbl_len - 1 + more, &pkey), -more);
      if (side.limits.max_qp_init_rd_atom + more > UINT8_MAX) continue;  // The attribute cannot hold it.
      ibv_qp_attr attr{.qp_state = IBV_QPS_RTS,
                       .max_rd_atomic = static_cast<uint8_t>(side.limits.max_qp_init_rd_atom + more)};
      MUST(try_rtr(side, qp = side.new_qp(), path));
      EXPECT_EQ(ibv_modify_qp(qp, &attr,
                              IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                  IBV_QP_MAX_QP_RD_ATOMIC),
                expected);
    }
  });
}

TEST_P(EachNic, Posting) {
  under(GetParam().name, [](Side& side) {
    const Nic& nic = GetParam();
    const Buffer memory = side.buffer(kPage);
    const ibv_sge byte = memory.sge(0, 1);
    const auto write = [&](std::vector<ibv_sge> sges) {
      return Request{IBV_WR_RDMA_WRITE, std::move(sges), memory.remote() + 2048};
    };
    const uint32_t recv_sges = std::min(side.limits.max_sge, 2);
    auto [error, cap, qp] = try_qp(side, {7, 7, 2, recv_sges, 16});
    if (nic.ignores_sge_caps)
      cap = {cap.max_send_wr, attributes_of(qp).cap.max_recv_wr, nic.send_sges, uint32_t(side.limits.max_sge),
             cap.max_inline_data};
    side.to_init(qp);
    EXPECT_EQ(write({byte}).try_post(qp), nic.send_early);
    if (nic.send_early != 0) expect_said("send-state", {"is in INIT", "RTR and RTS"});
    side.to_rtr(qp, side.address_of(qp));
    side.expect_no_completion();
    to_rts(qp);
    if (nic.send_early == 0) side.expect_completion();
    const auto posted = [&, qp = qp](Request request) {
      const int result = request.try_post(qp);
      if (result == 0) side.expect_completion();
      return result;
    };
    EXPECT_EQ(posted(write({cap.max_send_sge, byte})), 0);
    EXPECT_EQ(posted(write({cap.max_send_sge + 1, byte})), nic.send_sge);
    const unsigned inlined = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
    EXPECT_EQ(posted(write({memory.sge(0, cap.max_inline_data)}).flags(inlined)), 0);
    EXPECT_EQ(posted(write({memory.sge(0, cap.max_inline_data + 1)}).flags(inlined)), nic.send_inline);
    if (nic.send_sge != 0)
      expect_said("send-sge-limit",
                  {"wr.num_sge is " + to_string(cap.max_send_sge + 1),
                   "allows " + to_string(cap.max_send_sge) + " (max_send_sge)", "the send queue is not full"});
    if (nic.send_inline != 0)
      expect_said("send-inline-limit", {"allows " + to_string(cap.max_inline_data) + " inline (max_inline_data)"});
    EXPECT_EQ(post_chain(qp, {cap.max_send_wr + 1, write({byte}).flags(0)}),
              std::pair(nic.send_full, size_t{cap.max_send_wr}));

    EXPECT_EQ(try_receive(qp, {cap.max_recv_sge + 1, byte}), nic.recv_sge);
    for (uint32_t i = 0; i < cap.max_recv_wr; ++i) EXPECT_EQ(try_receive(qp, {cap.max_recv_sge, byte}), 0);
    EXPECT_EQ(try_receive(qp, {byte}), nic.recv_full);
  });
}

TEST_P(EachNic, ReadsAndMessages) {
  under(GetParam().name, [](Side& side) {
    const Buffer memory = side.buffer(kPage);
    const uint32_t sges = GetParam().send_sges;
    const QpOptions options{.cap = {4, 1, sges, 1, 0}};
    ibv_qp* qp = connected_to_itself(side, options);
    const auto read = [&](size_t count) {
      return Request{IBV_WR_RDMA_READ, {count, memory.sge(0, 1)}, memory.remote() + 512}.try_post(qp);
    };
    EXPECT_EQ(read(side.limits.max_sge_rd), 0);
    side.expect_completion();
    EXPECT_EQ(read(side.limits.max_sge_rd + 1), GetParam().send_sge != 0 ? GetParam().send_sge : EINVAL);

    // Too long is refused before any key is looked at. The longest gets as far as its key.
    const uint64_t longest = std::min<uint64_t>(port_of(side).max_msg_sz, uint64_t{1} << 31);
    EXPECT_EQ(Request(IBV_WR_RDMA_WRITE, {memory.sge(0, longest + 1)}, memory.remote()).try_post(qp), EINVAL);
    expect_said("send-length", {"is " + to_string(longest) + "\n"});
    Request(IBV_WR_RDMA_WRITE, {memory.sge(0, longest)}, memory.remote()).try_post(qp);
    EXPECT_THAT(explanations(), testing::HasSubstr(to_string(longest) + " bytes at"));
  });
}

TEST_P(EachNic, RegionsAndDeviceMemory) {
  under(GetParam().name, [](Side& side) {
    ibv_device_attr_ex device{};
    MUST(ibv_query_device_ex(side.context, nullptr, &device));
    ibv_alloc_dm_attr over{device.max_dm_size + 1};
    ibv_alloc_dm_attr all{device.max_dm_size};
    EXPECT_EQ(refusal(ibv_alloc_dm(side.context, &over)), device.max_dm_size == 0 ? EOPNOTSUPP : EINVAL);
    EXPECT_EQ(refusal(ibv_alloc_dm(side.context, &all)), device.max_dm_size == 0 ? EOPNOTSUPP : 0);
    if (side.limits.max_mr_size == UINT64_MAX) return;
    // No process has that much memory, so a length that the device allows gets as far as EFAULT.
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, nullptr, side.limits.max_mr_size, 0)), EFAULT);
    EXPECT_EQ(refusal(ibv_reg_mr(side.pd, nullptr, side.limits.max_mr_size + 1, 0)),
              std::string_view{GetParam().name} == "qedr" ? EFAULT : EINVAL);
    expect_said("region-size", {"max_mr_size is " + to_string(side.limits.max_mr_size)});
  });
}

struct Count {
  const char* key;
  int ibv_device_attr::*limit;
  int made_by_side;
  std::function<int(const Side&)> make_one;
};

const std::vector<Count>& counts() {
  static uint64_t word;
  static const std::vector<Count> all{
      {"max_qp", &ibv_device_attr::max_qp, 0, [](const Side& side) { return try_qp(side, {}).error; }},
      {"max_cq", &ibv_device_attr::max_cq, 1,
       [](const Side& side) { return refusal(ibv_create_cq(side.context, 1, nullptr, nullptr, 0)); }},
      {"max_srq", &ibv_device_attr::max_srq, 0,
       [](const Side& side) {
         ibv_srq_init_attr attr{nullptr, {1, 1}};
         return refusal(ibv_create_srq(side.pd, &attr));
       }},
      {"max_pd", &ibv_device_attr::max_pd, 1, [](const Side& side) { return refusal(ibv_alloc_pd(side.context)); }},
      {"max_mr", &ibv_device_attr::max_mr, 0,
       [](const Side& side) { return refusal(ibv_reg_mr(side.pd, &word, sizeof word, 0)); }},
      {"max_mw", &ibv_device_attr::max_mw, 0,
       [](const Side& side) { return refusal(ibv_alloc_mw(side.pd, IBV_MW_TYPE_1)); }},
      {"max_ah", &ibv_device_attr::max_ah, 0, [](const Side& side) {
         ibv_ah_attr path = side.path_to({});
         MUST(ibv_query_gid(side.context, 1, side.gid_index, &path.grh.dgid));
         return refusal(ibv_create_ah(side.pd, &path));
       }}};
  return all;
}

// Past this many, a count is walked only with its value lowered.
constexpr int kLongestWalk = 131'072;

void walk(const Side& side, const Count& count, int error) {
  const int limit = side.limits.*count.limit;
  if (limit > kLongestWalk) return;
  for (int made = count.made_by_side; made < limit; ++made) ASSERT_EQ(count.make_one(side), 0) << count.key << made;
  EXPECT_EQ(count.make_one(side), limit == 0 ? EOPNOTSUPP : error) << count.key;
  EXPECT_THAT(explanations(), testing::HasSubstr(count.key + (" is " + to_string(limit))));
}

TEST_P(EachNic, CountsOfObjects) {
  for (const Count& count : counts()) {
    const auto body = [&](Side& side) { walk(side, count, GetParam().too_many_objects); };
    under(GetParam().name, body);
    under(GetParam().name, (count.key + std::string{"=5"}).c_str(), [&](Side& side) {
      if (side.limits.max_srq_wr != 0 || count.limit != &ibv_device_attr::max_srq) body(side);
    });
  }
}

TEST(Counts, AMillionOfEachCanBeHadWhereTheNicOffersThat) {
  if (is_sanitized() || is_emulated()) GTEST_SKIP() << "there, they take more time or memory than a process may have";
  constexpr int kMillion = 1'000'000;
  for (const Count& count : counts()) {
    under("mlx5", [&](Side& side) {
      if (side.limits.*count.limit < kMillion) return;  // CountsOfObjects walks all 131,072 QPs.
      for (int made = 0; made < kMillion; ++made) ASSERT_EQ(count.make_one(side), 0) << count.key << made;
    });
  }
}

TEST_P(EachNic, MulticastGroups) {
  under(GetParam().name, [](Side& side) {
    const auto group = [](int number) {
      return ibv_gid{
          {0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, uint8_t(number >> 16), uint8_t(number >> 8), uint8_t(number)}};
    };
    const auto attach = [&](ibv_qp* qp, ibv_gid gid) { return ibv_attach_mcast(qp, &gid, 0); };
    if (side.limits.max_mcast_grp == 0) {
      const Created datagrams = try_qp(side, {}, IBV_QPT_UD);
      EXPECT_EQ(datagrams.error != 0 ? datagrams.error : attach(datagrams.qp, group(0)), EOPNOTSUPP);
      return;
    }
    const auto datagram_qp = [&] { return try_qp(side, {}, IBV_QPT_UD).qp; };
    for (int i = 0; i < side.limits.max_mcast_qp_attach; ++i) ASSERT_EQ(attach(datagram_qp(), group(0)), 0);
    ibv_qp* qp = datagram_qp();
    EXPECT_EQ(attach(qp, group(0)), ENOMEM);
    expect_said("object-limit", {"max_mcast_qp_attach is"});
    const int groups = side.limits.max_mcast_grp;
    for (int i = 1; i < std::min(groups, kLongestWalk); ++i) ASSERT_EQ(attach(qp, group(i)), 0);
    if (groups > kLongestWalk) return;
    EXPECT_EQ(attach(qp, group(groups)), ENOMEM);
    expect_said("object-limit", {"max_mcast_grp is " + to_string(side.limits.max_mcast_grp)});
  });
}

TEST_P(EachNic, PostingInTheErrorState) {
  under(GetParam().name, [](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    MUST(move_to(qp, IBV_QPS_ERR));
    EXPECT_EQ(Request{IBV_WR_SEND}.try_post(qp), GetParam().send_in_error);
    EXPECT_EQ(try_receive(qp, {}), GetParam().send_in_error);
    if (GetParam().send_in_error != 0) return expect_said("send-in-error", {"is in ERR", "[recv-in-error]"});
    side.expect_completion(IBV_WC_WR_FLUSH_ERR);
    side.expect_completion(IBV_WC_WR_FLUSH_ERR);
  });
}

}  // namespace
}  // namespace uroce::test
