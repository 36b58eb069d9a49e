// Memory windows of both types.

#include "support/side.h"

namespace uroce::test {
namespace {

constexpr unsigned kBindable = kAllRights | IBV_ACCESS_MW_BIND;

ibv_mw* new_window(const Side& side, ibv_mw_type type, ibv_pd* pd = nullptr) {
  side.require(side.limits.max_mw > 0, "memory windows");
  return MUST(ibv_alloc_mw(pd != nullptr ? pd : side.pd, type));
}

ibv_mw_bind_info over(const Buffer& buffer, size_t offset, size_t length, unsigned access = IBV_ACCESS_REMOTE_READ) {
  return {buffer.mr, buffer.address() + offset, length, access};
}

// Gives the new key.
uint32_t bind(const Side& side, ibv_qp* qp, ibv_mw* window, const ibv_mw_bind_info& info,
              ibv_wc_status status = IBV_WC_SUCCESS) {
  ibv_mw_bind request{0, IBV_SEND_SIGNALED, info};
  if (window->type == IBV_MW_TYPE_1) {
    MUST(ibv_bind_mw(qp, window, &request));
  } else {
    Request{IBV_WR_BIND_MW}.bind(window, ibv_inc_rkey(window->rkey), info).post(qp);
    window->rkey = ibv_inc_rkey(window->rkey);
  }
  const ibv_wc wc = side.expect_completion(status);
  EXPECT_TRUE(status != IBV_WC_SUCCESS || wc.opcode == IBV_WC_BIND_MW);
  return window->rkey;
}

struct Probe {
  ibv_wr_opcode opcode;
  Remote remote;
  uint32_t length;
  bool stop;
};

// The owner's side of a test in which the peer makes one request after another.
class Owner {
 public:
  explicit Owner(Side& side) : side_(side), buffer(side.buffer(kLinkBytes, kBindable)), qp(side.connected_qp()) {
    buffer.put(0, pattern(2, kLinkBytes));
  }

  ibv_wc_status peer_does(ibv_wr_opcode opcode, Remote remote, uint32_t length = 8) const {
    side_.tell(Probe{opcode, remote, length, false});
    return side_.hear<ibv_wc_status>();
  }
  ibv_wc_status peer_reads(size_t offset, uint32_t rkey, uint32_t length = 8) const {
    return peer_does(IBV_WR_RDMA_READ, {buffer.address() + offset, rkey}, length);
  }

 private:
  Side& side_;

 public:
  Buffer buffer;
  ibv_qp* qp;
};

void with_prober(const std::function<void(Side&, const Owner&)>& body) {
  run_sides(
      {[&](Side& side) {
         body(side, Owner{side});
         side.tell(Probe{.stop = true});
       },
       [](Side& side) {
         const Buffer local = side.buffer(kLinkBytes);
         local.put(0, pattern(1, kLinkBytes));
         ibv_qp* qp = side.connected_qp();
         for (Probe probe{}; !(probe = side.hear<Probe>()).stop;) {
           const size_t offset = probe.opcode == IBV_WR_RDMA_READ ? kPage : 0;
           Request{probe.opcode, {local.sge(offset, probe.length)}, probe.remote}.immediate(probe.remote.rkey).post(qp);
           side.tell(side.completion().status);
         }
       }});
}

class Windows : public testing::TestWithParam<ibv_mw_type> {};
INSTANTIATE_TEST_SUITE_P(, Windows, testing::Values(IBV_MW_TYPE_1, IBV_MW_TYPE_2), testing::PrintToStringParamName());

TEST_P(Windows, GrantTheirRangeAndNoMore) {
  with_prober([&](Side& side, const Owner& owner) {
    const uint32_t rkey =
        bind(side, owner.qp, new_window(side, GetParam()), over(owner.buffer, 100, 9000, IBV_ACCESS_REMOTE_WRITE));
    EXPECT_EQ(owner.peer_does(IBV_WR_RDMA_WRITE, {owner.buffer.address() + 100, rkey}, 9000), IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(owner.buffer.copy(100, 9000), pattern(1, 9000)));
    EXPECT_EQ(owner.peer_does(IBV_WR_RDMA_WRITE, {owner.buffer.address() + 9093, rkey}), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST_P(Windows, GrantTheirRightsAndNoMore) {
  with_prober([&](Side& side, const Owner& owner) {
    const uint32_t rkey = bind(side, owner.qp, new_window(side, GetParam()), over(owner.buffer, 0, 64));
    EXPECT_EQ(owner.peer_reads(0, rkey), IBV_WC_SUCCESS);
    EXPECT_EQ(owner.peer_does(IBV_WR_RDMA_WRITE, {owner.buffer.address(), rkey}), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST_P(Windows, HoldTheirRegionUntilTheyAreFreed) {
  with_prober([&](Side& side, const Owner& owner) {
    ibv_mw* window = new_window(side, GetParam());
    const uint32_t rkey = bind(side, owner.qp, window, over(owner.buffer, 0, 64));
    EXPECT_EQ(ibv_dereg_mr(owner.buffer.mr), EBUSY);
    EXPECT_EQ(owner.peer_reads(0, rkey), IBV_WC_SUCCESS);
    MUST(ibv_dealloc_mw(window));
    EXPECT_EQ(owner.peer_reads(0, rkey), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(ibv_dereg_mr(owner.buffer.mr), 0);
  });
}

TEST_P(Windows, RefuseBadBinds) {
  const std::vector<std::function<ibv_mw_bind_info(Side&)>> binds{
      [](Side& side) { return over(side.buffer(64, kAllRights), 0, 64); },
      [](Side& side) { return over(side.buffer(64, kBindable), 1, 64); },
      [](Side& side) { return over(side.buffer(64, IBV_ACCESS_MW_BIND), 0, 64, IBV_ACCESS_REMOTE_WRITE); },
  };
  for (const auto& make : binds) {
    with_prober([&](Side& side, const Owner& owner) {
      bind(side, owner.qp, new_window(side, GetParam()), make(side), IBV_WC_MW_BIND_ERR);
      EXPECT_EQ(state_of(owner.qp), IBV_QPS_ERR);
      side.expect_explained("window-bind");
    });
  }
}

TEST_P(Windows, NeedTheQpsPd) {
  with_prober([&](Side& side, const Owner& owner) {
    ibv_pd* other = MUST(ibv_alloc_pd(side.context));
    bind(side, owner.qp, new_window(side, GetParam(), other), over(side.buffer(64, kBindable, other), 0, 64),
         IBV_WC_MW_BIND_ERR);
  });
}

TEST_P(Windows, OfType2ServeOnlyTheQpThatBoundThem) {
  with_prober([&](Side& side, const Owner& owner) {
    ibv_qp* other = side.new_qp();
    side.connect(other, side.address_of(other));
    const uint32_t rkey = bind(side, other, new_window(side, GetParam()), over(owner.buffer, 0, 64));
    EXPECT_EQ(owner.peer_reads(0, rkey), GetParam() == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    MUST(ibv_destroy_qp(other));
    EXPECT_EQ(ibv_dereg_mr(owner.buffer.mr), GetParam() == IBV_MW_TYPE_1 ? EBUSY : 0);
  });
}

TEST_P(Windows, OnlyOfType2CanBeInvalidatedByASend) {
  with_prober([&](Side& side, const Owner& owner) {
    const uint32_t rkey = bind(side, owner.qp, new_window(side, GetParam()), over(owner.buffer, 0, 64));
    receive(owner.qp, {owner.buffer.sge(100, 8)});
    const ibv_wc_status status = owner.peer_does(IBV_WR_SEND_WITH_INV, {0, rkey});
    if (GetParam() == IBV_MW_TYPE_1) {
      EXPECT_EQ(status, IBV_WC_REM_ACCESS_ERR);
      return;
    }
    const ibv_wc wc = side.expect_completion();
    EXPECT_EQ(std::tuple(status, wc.wc_flags & IBV_WC_WITH_INV, wc.invalidated_rkey),
              std::tuple(IBV_WC_SUCCESS, unsigned{IBV_WC_WITH_INV}, rkey));
    EXPECT_EQ(owner.peer_reads(0, rkey), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST(WindowsOfType1, RebindingKillsTheOldKeyAndAnEmptyBindFreesTheRegion) {
  with_prober([](Side& side, const Owner& owner) {
    ibv_mw* window = new_window(side, IBV_MW_TYPE_1);
    const uint32_t old_key = bind(side, owner.qp, window, over(owner.buffer, 0, 64));
    const uint32_t new_key = bind(side, owner.qp, window, over(owner.buffer, 0, 128));
    EXPECT_EQ(owner.peer_reads(120, new_key), IBV_WC_SUCCESS);
    const Buffer other = side.buffer(64, kBindable);
    ibv_mw* second = new_window(side, IBV_MW_TYPE_1);
    bind(side, owner.qp, second, over(other, 0, 64));
    bind(side, owner.qp, second, over(other, 0, 0));
    EXPECT_EQ(ibv_dereg_mr(other.mr), 0);
    EXPECT_EQ(owner.peer_reads(0, old_key), IBV_WC_REM_ACCESS_ERR);
  });
}

TEST(WindowsOfType2, MustBeInvalidatedBeforeTheyAreBoundAgain) {
  with_prober([](Side& side, const Owner& owner) {
    ibv_mw* window = new_window(side, IBV_MW_TYPE_2);
    Request{IBV_WR_LOCAL_INV}.immediate(bind(side, owner.qp, window, over(owner.buffer, 0, 64))).post(owner.qp);
    EXPECT_EQ(side.expect_completion().opcode, IBV_WC_LOCAL_INV);
    const uint32_t rkey =
        bind(side, owner.qp, window, over(owner.buffer, 64, 64, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED));
    EXPECT_EQ(owner.peer_does(IBV_WR_RDMA_WRITE, {8, rkey}), IBV_WC_SUCCESS);
    EXPECT_EQ(owner.buffer.copy(72, 8), pattern(1, 8));
    bind(side, owner.qp, window, over(owner.buffer, 0, 64), IBV_WC_MW_BIND_ERR);
  });
}

TEST(WindowsOfType2, AreTheOnlyThingThatCanBeInvalidated) {
  with_prober([](Side& side, const Owner& owner) {
    Request{IBV_WR_LOCAL_INV}.immediate(owner.buffer.mr->rkey).post(owner.qp);
    side.expect_completion(IBV_WC_MW_BIND_ERR);
    side.expect_explained("invalidate-key");
  });
}

}  // namespace
}  // namespace uroce::test
