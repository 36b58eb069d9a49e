// EFA's statuses. A remote one fails its own request and no other.
#include "efa/endpoint.h"

namespace uroce::test {
namespace {

ON_EACH_PATH(Errors);

void expect_failure(Endpoint& end, const Operation& operation, uint32_t vendor_err, ibv_wc_status status,
                    const std::string& rule) {
  end.post(operation);
  const Completion failed = end.expect_next(vendor_err);
  if (end.options.path == Path::kCalls) {
    EXPECT_EQ(failed.status, status);
  }
  // On the wire, the target's explanation is quoted.
  end.expect_explained(rule);
}

// The two ends' QPs both still work.
void send_one_more(Endpoint& end) {
  end.meet();
  end.post({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = 99});
  end.expect_next();
  EXPECT_EQ(state_of_efa(end.qp), IBV_QPS_RTS);
}
void receive_one_more(Endpoint& end) {
  end.meet();
  end.post_receive({end.local.sge(0, 8)});
  EXPECT_EQ(end.expect_next().immediate, 99);
}

TEST_P(Errors, ABadKeyOrRangeOrQpLeavesBothQpsAlive) {
  run_endpoints(
      {GetParam()},
      [](Endpoint& end) {
        const ibv_sge sge = end.local.sge(0, 5000);
        expect_failure(end, {IBV_WR_RDMA_READ, {sge}, {end.remote.address, end.remote.rkey ^ 0x100}}, 7,
                       IBV_WC_REM_ACCESS_ERR, "key-unknown");
        expect_failure(end, {IBV_WR_RDMA_WRITE, {sge}, end.remote + (end.options.bytes - 4999)}, 7,
                       IBV_WC_REM_ACCESS_ERR, "key-range");
        expect_failure(end, {.qpn = end.peer.qpn ^ 1}, 9, IBV_WC_REM_INV_RD_REQ_ERR, "peer-absent");
        expect_said("peer-absent", {"vendor_err 9", "the QP goes on"});
        send_one_more(end);
      },
      [](Endpoint& end) {
        receive_one_more(end);
        EXPECT_TRUE(holds(end.local.bytes, pattern(2, end.options.bytes)));
      });
}

TEST_P(Errors, ATargetWithNoAhRefusesReadsAndWrites) {
  run_endpoints(
      {GetParam()}, {.path = GetParam(), .has_ah = false},
      [](Endpoint& end) {
        for (const auto opcode : {IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE})
          expect_failure(end, {opcode, {end.local.sge(0, 8)}, end.remote}, 14, IBV_WC_REM_OP_ERR, "unknown-peer");
        expect_said("unknown-peer", {"vendor_err 14"});
        end.meet();
        end.meet();
        end.post({IBV_WR_RDMA_READ, {end.local.sge(0, 8)}, end.remote});
        end.expect_next();
      },
      [](Endpoint& end) {
        end.meet();
        end.new_ah(end.peer.gid);
        end.meet();
      });
}

TEST_P(Errors, BothEndsMustAgreeOnUnsolicitedWrites) {
  run_endpoints(
      {.path = GetParam(), .flags = efadv::kQpUnsolicitedWriteRecv}, {GetParam()},
      [](Endpoint& end) {
        expect_failure(end, {IBV_WR_RDMA_WRITE_WITH_IMM, {end.local.sge(0, 8)}, end.remote}, 18, IBV_WC_REM_INV_REQ_ERR,
                       "feature-mismatch");
        expect_said("feature-mismatch", {"vendor_err 18"});
        send_one_more(end);
      },
      receive_one_more);
}

TEST_P(Errors, RnrRetriesRunOut) {
  run_endpoints(
      {.path = GetParam(), .rnr_retry = 3},
      [](Endpoint& end) {
        expect_failure(end, {}, 10, IBV_WC_RNR_RETRY_EXC_ERR, "srd-not-ready");
        expect_said("srd-not-ready", {"vendor_err 10"});
        end.meet();
        end.meet();
        end.post({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = 99});
        end.expect_next();
      },
      [](Endpoint& end) {
        end.meet();
        end.post_receive({end.local.sge(0, 8)});
        end.meet();
        EXPECT_EQ(end.expect_next().immediate, 99);
      });
}

TEST_P(Errors, ASendThatWaitsHoldsUpNoOther) {
  run_endpoints(
      {GetParam()},
      [](Endpoint& end) {
        end.post({.id = 1});
        end.post({.opcode = IBV_WR_RDMA_WRITE, .sges = {end.local.sge(0, 8)}, .remote = end.remote, .id = 2});
        EXPECT_EQ(end.expect_next().id, 2);
        end.meet();
        EXPECT_EQ(end.expect_next().id, 1);
      },
      [](Endpoint& end) {
        end.meet();
        end.post_receive({end.local.sge(8, 8)});
        end.expect_next();
      });
}

TEST_P(Errors, AShortReceiveFailsAtBothEnds) {
  run_endpoints(
      {GetParam()},
      [](Endpoint& end) {
        expect_failure(end, {.sges = {end.local.sge(0, 9)}}, 11, IBV_WC_REM_INV_REQ_ERR, "recv-too-short");
        send_one_more(end);
      },
      [](Endpoint& end) {
        end.post_receive({end.local.sge(0, 8)});
        end.expect_next(6);
        receive_one_more(end);
      });
}

TEST_P(Errors, ALocalErrorFlushesWhatIsOutstanding) {
  for (const uint32_t vendor_err : {5, 6}) {
    run_endpoints(
        {GetParam()},
        [&](Endpoint& end) {
          ibv_sge sge = end.local.sge(0, vendor_err == 6 ? 8929 : 8);
          if (vendor_err == 5) sge.lkey ^= 0x100;
          end.post({.id = 1});  // The target has no receive for it.
          end.post({.sges = {sge}, .id = 2});
          std::map<uint64_t, uint32_t> outcomes;
          while (outcomes.size() < 2) {
            const Completion next = end.next();
            outcomes[next.id] = next.vendor_err;
          }
          EXPECT_EQ(outcomes, (std::map<uint64_t, uint32_t>{{1, 1}, {2, vendor_err}}));
          end.expect_explained(vendor_err == 5 ? "key-unknown" : "send-length");
        },
        idle);
  }
}

TEST_P(Errors, DestroyingAnAhFailsItsRequests) {
  run_endpoints(
      {GetParam()},
      [](Endpoint& end) {
        end.post({});
        MUST(ibv_destroy_ah(end.ah));
        end.expect_next(1);
        end.expect_explained("ah-destroyed");
        end.ah = end.new_ah(end.peer.gid);
        send_one_more(end);
      },
      receive_one_more);
}

TEST_P(Errors, ADeadProcessIsABadQp) {
  run_endpoints(
      {GetParam()},
      [](Endpoint& end) {
        end.post({});
        end.meet();
        end.await_end();
        end.expect_next(9);
        expect_failure(end, {}, 9, IBV_WC_REM_INV_RD_REQ_ERR, "peer-absent");
      },
      [](Endpoint& end) {
        end.meet();
        raise(SIGKILL);
      });
}

TEST(Faults, ARemoteStatusFailsOneRequestAndCarriesEfasCode) {
  setenv("UROCE_FAULT", "completion:nth=1,opcode=RDMA_WRITE,status=REM_ACCESS_ERR", 1);
  for (const Path path : {Path::kCalls, Path::kRings}) {
    run_endpoints(
        {path},
        [](Endpoint& end) {
          expect_failure(end, {IBV_WR_RDMA_WRITE, {end.local.sge(0, 8)}, end.remote}, 7, IBV_WC_REM_ACCESS_ERR,
                         "fault-injected");
          send_one_more(end);
        },
        receive_one_more);
  }
  unsetenv("UROCE_FAULT");
}

TEST(Races, TwoWritesOfOneQpToTheSameBytesAreUnordered) {
  setenv("UROCE_STRICT", "1", 1);
  run_endpoints(
      {},
      [](Endpoint& end) {
        // A request is held back only for a moment, and a thread that loses its core may miss that.
        EXPECT_TRUE(eventually([&] {
          for (const size_t from : {0, 64}) end.post({IBV_WR_RDMA_WRITE, {end.local.sge(from, 64)}, end.remote});
          for (int left = 2; left > 0; --left) end.expect_next();
          return !explanations().empty();
        }));
        expect_said("unordered-access", {"SRD keeps no order"});
      },
      idle);
  unsetenv("UROCE_STRICT");
}

TEST(Refusals, OfPosts) {
  run_endpoints(
      {.depth = 4},
      [](Endpoint& end) {
        const auto send = [&](unsigned flags) {
          return Request{IBV_WR_SEND}.to(end.ah, end.peer.qpn).flags(flags).try_post(end.qp);
        };
        EXPECT_EQ(send(0), EINVAL);
        expect_said("send-unsignalled", {"lacks sq_sig_all"});
        EXPECT_EQ(send(IBV_SEND_SIGNALED | IBV_SEND_FENCE), EINVAL);
        expect_said("send-flags", {"IBV_SEND_FENCE"});
        EXPECT_EQ(Request{IBV_WR_RDMA_WRITE}.to(end.ah, end.peer.qpn).try_post(end.qp), EINVAL);
        const std::vector two{end.local.sge(0, 8), end.local.sge(8, 8)};
        for (const auto opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ})
          EXPECT_EQ(end.try_post({opcode, two, end.remote}), EINVAL);
        EXPECT_EQ(end.try_post({.opcode = IBV_WR_RDMA_WRITE, .sges = {two[0]}, .is_inline = true}), EINVAL);
        EXPECT_EQ(end.try_post({.sges = {end.local.sge(0, 33)}, .is_inline = true}), EINVAL);
        for (int posted = 0; posted < 4; ++posted) end.post({});
        EXPECT_EQ(end.try_post({}), ENOMEM);
        MUST(move_to(end.qp, IBV_QPS_ERR));
        for (int flushed = 0; flushed < 4; ++flushed) EXPECT_EQ(end.expect_next(1).status, IBV_WC_WR_FLUSH_ERR);
        EXPECT_EQ(end.try_post({}), EINVAL);
        EXPECT_EQ(try_receive(end.qp, two), EINVAL);
      },
      idle);
}

}  // namespace
}  // namespace uroce::test
