// Objects in use, stale handles, and each advertised limit.

#include <set>

#include "support/side.h"
#include "support/surroundings.h"

namespace uroce::test {
namespace {

TEST(Lifetimes, WhatIsInUseCannotBeDestroyed) {
  alone([](Side& side) {
    ibv_comp_channel* channel = MUST(ibv_create_comp_channel(side.context));
    ibv_cq* cq = side.new_cq(8, channel);
    ibv_srq* srq = side.new_srq(4);
    ibv_qp* qp = side.new_qp({.cq = cq, .srq = srq});
    ibv_ah* ah = side.new_ah(side.address_of(qp).gid);
    const Buffer buffer = side.buffer(8);
    EXPECT_EQ(ibv_destroy_comp_channel(channel), EBUSY);
    EXPECT_EQ(ibv_destroy_cq(cq), EBUSY);
    EXPECT_EQ(ibv_destroy_srq(srq), EBUSY);
    side.expect_explained("object-in-use");
    const std::vector<std::function<int()>> users{
        [&] { return ibv_destroy_qp(qp); }, [&] { return ibv_destroy_srq(srq); }, [&] { return ibv_destroy_ah(ah); },
        [&] { return ibv_dereg_mr(buffer.mr); }};
    for (const auto& destroy : users) {
      EXPECT_EQ(ibv_dealloc_pd(side.pd), EBUSY);
      EXPECT_EQ(destroy(), 0);
    }
    EXPECT_EQ(ibv_dealloc_pd(side.pd), 0);
    EXPECT_EQ(ibv_destroy_cq(cq), 0);
    EXPECT_EQ(ibv_destroy_comp_channel(channel), 0);
  });
}

template <class T>
void expect_handle_checked(T* object, int (*destroy)(T*)) {
  const uint32_t handle = std::exchange(object->handle, 0xdead'beef);
  EXPECT_EQ(destroy(object), ENOENT);
  object->handle = handle;
  EXPECT_EQ(destroy(object), 0);
}

TEST(Lifetimes, ACorruptedHandleIsRefused) {
  alone([](Side& side) {
    expect_handle_checked(side.new_qp(), ibv_destroy_qp);
    expect_handle_checked(side.new_srq(1), ibv_destroy_srq);
    expect_handle_checked(side.buffer(8).mr, ibv_dereg_mr);
    expect_handle_checked(side.cq, ibv_destroy_cq);
    expect_handle_checked(side.pd, ibv_dealloc_pd);
    side.expect_explained("stale-object");
  });
}

TEST(Lifetimes, ADestroyedOrForeignObjectIsRefused) {
  run_configured({{"UROCE_PROFILE", "generic"}}, {[](Side& side) {
                   ibv_qp_init_attr attr{nullptr, side.cq, side.cq, nullptr, {}, IBV_QPT_RC, 0};
                   EXPECT_EQ(
                       refusal(ibv_create_qp(MUST(ibv_alloc_pd(MUST(ibv_open_device(side.context->device)))), &attr)),
                       EINVAL);
                   side.expect_explained("foreign-object");
                   MUST(ibv_destroy_cq(side.cq));
                   EXPECT_EQ(ibv_destroy_cq(side.cq), ENOENT);
                   EXPECT_EQ(refusal(ibv_create_qp(side.pd, &attr)), ENOENT);
                 }});
}

TEST(Lifetimes, ClosingAContextFreesAllThatItHolds) {
  run_configured({{"UROCE_SET", "max_qp=2,max_mr=1,max_mw=1,max_cq=3,max_srq=1,max_pd=2,max_ah=1,max_mcast_grp=1"}},
                 {[](Side& first) {
                   const auto descriptors = [] { return footprint().first; };
                   std::optional<long> steady;
                   for (uint8_t round = 0; round < 20; ++round) {
                     const Side side{static_cast<const Lines&>(first)};
                     ibv_qp* qp = side.new_qp(
                         {.cq = side.new_cq(8, MUST(ibv_create_comp_channel(side.context))), .srq = side.new_srq(4)});
                     side.connect(qp, side.address_of(qp));
                     ibv_mw* window = MUST(ibv_alloc_mw(side.pd, IBV_MW_TYPE_1));
                     const Buffer buffer = side.buffer(kLinkBytes, kAllRights | IBV_ACCESS_MW_BIND);
                     ibv_mw_bind bind{0, 0, {buffer.mr, buffer.address(), 8, 0}};
                     MUST(ibv_bind_mw(qp, window, &bind));
                     const ibv_gid group{{0xff, 0x0e, round}};
                     MUST(ibv_attach_mcast(side.new_qp({.type = IBV_QPT_UD}), &group, 0));
                     side.new_ah(side.address_of(qp).gid);
                     MUST(ibv_close_device(side.context));
                     // Joining a group connects us to whatever else is running, so leave room for those.
                     EXPECT_LT(descriptors(), steady.emplace(steady.value_or(descriptors())) + 19);
                   }
                 }});
}

TEST(Lifetimes, EachCountCanBeReachedAndNotPassed) {
  run_configured({{"UROCE_PROFILE", "generic"}}, {[](Side& side) {
                   if (is_emulated()) skip("in an emulator, a million objects take longer than a process may live");
                   const auto expect_limit = [](int limit, const auto& create) {
                     int made = 0;
                     while (made <= limit && create() != nullptr) ++made;
                     EXPECT_EQ(std::pair(made, errno), std::pair(limit, ENOMEM));
                   };
                   const auto page = map_pages(kPage);
                   ibv_qp_init_attr qp{nullptr, side.cq, side.cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_RC, 0};
                   ibv_srq_init_attr srq{nullptr, {1, 1, 0}};
                   ibv_ah_attr path = side.path_to(side.address_of(side.new_qp()).gid);
                   expect_limit(side.limits.max_qp - 1, [&] { return ibv_create_qp(side.pd, &qp); });
                   expect_limit(side.limits.max_cq - 1,
                                [&] { return ibv_create_cq(side.context, 1, nullptr, nullptr, 0); });
                   expect_limit(side.limits.max_pd - 1, [&] { return ibv_alloc_pd(side.context); });
                   expect_limit(side.limits.max_srq, [&] { return ibv_create_srq(side.pd, &srq); });
                   expect_limit(side.limits.max_ah, [&] { return ibv_create_ah(side.pd, &path); });
                   expect_limit(side.limits.max_mw, [&] { return ibv_alloc_mw(side.pd, IBV_MW_TYPE_2); });
                   expect_limit(side.limits.max_mr, [&] { return ibv_reg_mr(side.pd, page.data(), 8, 0); });
                   side.expect_explained("object-limit", "max_qp is");
                 }});
}

TEST(Lifetimes, EachSizeCanBeReachedAndNotPassed) {
  alone([](Side& side) {
    const ibv_device_attr& limits = side.limits;
    const auto qp_with = [&](uint32_t ibv_qp_cap::*field) {
      return [&, field](uint32_t value) {
        ibv_qp_init_attr attr{nullptr, side.cq, side.cq, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_RC, 0};
        attr.cap.*field = value;
        return refusal(ibv_create_qp(side.pd, &attr));
      };
    };
    const auto srq_with = [&](ibv_srq_attr sizes) {
      ibv_srq_init_attr attr{nullptr, sizes};
      return refusal(ibv_create_srq(side.pd, &attr));
    };
    const std::vector<std::pair<int, std::function<int(uint32_t)>>> sizes{
        {limits.max_qp_wr, qp_with(&ibv_qp_cap::max_send_wr)},
        {limits.max_qp_wr, qp_with(&ibv_qp_cap::max_recv_wr)},
        {limits.max_sge, qp_with(&ibv_qp_cap::max_send_sge)},
        {limits.max_sge, qp_with(&ibv_qp_cap::max_recv_sge)},
        {limits.max_srq_wr,
         [&](uint32_t value) {
           return srq_with({value, 1, 0});
         }},
        {limits.max_srq_sge,
         [&](uint32_t value) {
           return srq_with({1, value, 0});
         }},
        {limits.max_cqe, [&](int value) { return refusal(ibv_create_cq(side.context, value, nullptr, nullptr, 0)); }},
        {side.context->num_comp_vectors - 1,
         [&](int value) { return refusal(ibv_create_cq(side.context, 1, nullptr, nullptr, value)); }},
    };
    for (const auto& [limit, create] : sizes) {
      EXPECT_EQ(create(limit), 0) << limit;
      EXPECT_EQ(create(limit + 1), EINVAL) << limit;
    }
    for (const char* rule : {"queue-capacity", "cq-size", "comp-vector"}) side.expect_explained(rule);
  });
}

TEST(Lifetimes, TheLargestRegionAndSgeListWork) {
  run_configured({{"UROCE_SET", "max_mr_size=20480,max_sge_rd=29"}}, {[](Side& side) {
                   EXPECT_EQ(refusal(ibv_reg_mr(side.pd, map_pages(kLinkBytes + 1).data(), kLinkBytes + 1, 0)), EINVAL);
                   const auto most = static_cast<uint32_t>(side.limits.max_sge);
                   ibv_qp* qp = side.new_qp({.cap = {4, 4, most, most, 0}});
                   side.connect(qp, side.address_of(qp));
                   const Buffer buffer = side.buffer(kLinkBytes);
                   buffer.put(0, pattern(1, most));
                   std::vector<ibv_sge> from;
                   std::vector<ibv_sge> to;
                   for (uint32_t i = 0; i < most; ++i)
                     from.push_back(buffer.sge(i, 1)), to.push_back(buffer.sge(kPage + i, 1));
                   EXPECT_EQ(Request(IBV_WR_RDMA_READ, to, buffer.remote()).try_post(qp), EINVAL);
                   receive(qp, to);
                   Request{IBV_WR_SEND, from}.flags(0).post(qp);
                   side.expect_completion();
                   EXPECT_EQ(buffer.copy(kPage, most), pattern(1, most));
                 }});
}

TEST(Lifetimes, EachCountOfQpsAndCqsMayPassSixteenBits) {
  constexpr size_t kCount = 70'000;
  constexpr QpOptions kSmall{.cap = {1, 1, 1, 1, 0}};
  // Both ends send and receive on the first QP and on the last two.
  const auto exchange = [&](const Side& side, const std::vector<ibv_qp*>& qps) {
    const Buffer buffer = side.buffer(16);
    for (ibv_qp* qp : {qps.front(), qps[qps.size() - 2], qps.back()}) {
      const QpAddress peer = side.swap(side.address_of(qp));
      side.connect(qp, peer);
      buffer.word(0) = qp->qp_num;
      receive(qp, {buffer.sge(8, 8)});
      side.meet();
      Request{IBV_WR_SEND, {buffer.sge(0, 8)}}.post(qp);
      for (int count = 0; count < 2; ++count) {
        const ibv_wc wc = side.completion(qp->send_cq);
        EXPECT_EQ(std::pair(wc.status, wc.qp_num), std::pair(IBV_WC_SUCCESS, qp->qp_num));
      }
      EXPECT_EQ(buffer.word(8), peer.qpn);
    }
  };
  const auto with = [&](size_t count) {
    return [&, count](Side& side) {
      std::vector<ibv_qp*> qps;
      std::set<uint32_t> numbers;
      for (QpOptions options = kSmall; qps.size() < count;) {
        options.cq = side.new_cq(2);
        numbers.insert(qps.emplace_back(side.new_qp(options))->qp_num);
      }
      EXPECT_EQ(numbers.size(), count);
      EXPECT_LT(*numbers.rbegin(), 0xff'ffffU);
      exchange(side, qps);
    };
  };
  run_configured({{"UROCE_SET", "max_qp=80000,max_cq=80000"}}, {with(kCount), with(3)});
}

}  // namespace
}  // namespace uroce::test
