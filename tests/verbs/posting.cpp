// What a post refuses, and how queue slots are counted.

#include "support/side.h"

namespace uroce::test {
namespace {

// After the refusal the QP must work as if nothing had been posted.
void expect_refused(const QpOptions& options, int error, const char* rule, const std::function<Request(Link&)>& make) {
  run_link(
      options,
      [&](Link& link) {
        EXPECT_EQ(post_chain(link.qp, {make(link)}), std::pair(error, size_t{0}));
        link.expect_explained(rule);
        link.meet();
        (options.type == IBV_QPT_UD ? link.datagram({}) : Request{IBV_WR_SEND}).id(9).post(link.qp);
        link.expect_completion(IBV_WC_SUCCESS, 9);
      },
      [&](Link& link) {
        receive(link.qp, {link.local.sge(0, kLinkBytes)});
        link.meet();
        EXPECT_EQ(link.expect_completion().byte_len, options.type == IBV_QPT_UD ? kGrhBytes : 0);
      });
}

TEST(Posting, RefusesTooManySges) {
  expect_refused({}, EINVAL, "send-sge-limit", [](Link& link) {
    return Request{IBV_WR_SEND, std::vector(attributes_of(link.qp).cap.max_send_sge + 1, link.local.sge(0, 1))};
  });
}

TEST(Posting, RefusesTooMuchInlineData) {
  expect_refused({}, EINVAL, "send-inline-limit", [](Link& link) {
    return Request{IBV_WR_SEND, {link.local.sge(0, attributes_of(link.qp).cap.max_inline_data + 1)}}.flags(
        IBV_SEND_INLINE);
  });
}

TEST(Posting, RefusesAnInlineRead) {
  expect_refused({}, EINVAL, "send-inline-opcode", [](Link& link) {
    return Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.remote}.flags(IBV_SEND_INLINE);
  });
}

TEST(Posting, RefusesOpcodesThatTheQpTypeLacks) {
  const auto of = [](int opcode) {
    return [opcode](Link& link) {
      return Request{static_cast<ibv_wr_opcode>(opcode), {link.local.sge(0, 8)}, link.remote};
    };
  };
  expect_refused({.type = IBV_QPT_UC}, EINVAL, "send-opcode", of(IBV_WR_RDMA_READ));
  expect_refused({.type = IBV_QPT_UC}, EINVAL, "send-opcode", of(IBV_WR_ATOMIC_CMP_AND_SWP));
  expect_refused({.type = IBV_QPT_UD}, EINVAL, "send-opcode",
                 [](Link& link) { return Request{IBV_WR_RDMA_WRITE}.to(link.ah, link.peer.qpn); });
  expect_refused({}, EINVAL, "send-opcode", of(IBV_WR_TSO));
  expect_refused({}, EINVAL, "send-opcode", of(IBV_WR_ATOMIC_WRITE));
}

TEST(Posting, RefusesAnAtomicWithoutEightLocalBytes) {
  for (const size_t size : {4, 16}) {
    expect_refused({}, EINVAL, "atomic-buffer", [&](Link& link) {
      return Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {link.local.sge(0, size)}, link.remote};
    });
  }
}

TEST(Posting, RefusesAReadWithoutReadDepth) {
  expect_refused({.read_depth = 0}, EINVAL, "send-read-depth", [](Link& link) {
    return Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.remote};
  });
}

TEST(Posting, RefusesAMessagePastThePortsLimit) {
  expect_refused({}, EINVAL, "send-length", [](Link& link) {
    return Request{IBV_WR_SEND, {link.local.sge(0, 0x8000'0000), link.local.sge(0, 0x8000'0001)}};  // 1 in 32 bits.
  });
}

TEST(Posting, RefusesAnAddressHandleOfAnotherPd) {
  expect_refused({.type = IBV_QPT_UD}, EINVAL, "send-ah", [](Link& link) {
    ibv_ah_attr path = link.path_to(link.peer.gid);
    return Request{IBV_WR_SEND}.to(MUST(ibv_create_ah(MUST(ibv_alloc_pd(link.context)), &path)), link.peer.qpn);
  });
}

TEST(Posting, NeedsTheRightState) {
  alone([](Side& side) {
    ibv_qp* qp = side.new_qp();
    EXPECT_EQ(try_receive(qp, {}), EINVAL);
    side.expect_explained("recv-state");
    EXPECT_EQ(Request{IBV_WR_SEND}.try_post(qp), EINVAL);
    side.to_init(qp);
    EXPECT_EQ(try_receive(qp, {}), 0);
    EXPECT_EQ(Request{IBV_WR_SEND}.try_post(qp), EINVAL);
    side.to_rtr(qp, side.address_of(qp));
    EXPECT_EQ(Request{IBV_WR_SEND}.try_post(qp), EINVAL);
    side.expect_explained("send-state", "is in RTR");
    side.expect_no_completion();
  });
}

TEST(Posting, AChainStopsAtTheBadRequest) {
  run_link(
      {},
      [](Link& link) {
        const auto write = [&](size_t at, size_t sges) {
          return Request{IBV_WR_RDMA_WRITE, std::vector(sges, link.local.sge(0, 1)), link.remote + at}.id(at);
        };
        EXPECT_EQ(post_chain(link.qp, {write(0, 1), write(1, 1), write(2, 40), write(3, 1)}),
                  std::pair(EINVAL, size_t{2}));
        link.expect_completion(IBV_WC_SUCCESS, 0);
        link.expect_completion(IBV_WC_SUCCESS, 1);
        link.expect_no_completion();
        link.meet();
      },
      [](Link& link) {
        link.meet();
        Bytes expected = pattern(2, 4);
        expected[0] = expected[1] = pattern(1, 1)[0];
        EXPECT_EQ(link.local.copy(0, 4), expected);
      });
}

TEST(Posting, AReceiveChainStopsAtTheBadRequest) {
  alone([](Side& side) {
    ibv_qp* qp = side.new_qp();
    side.to_init(qp);
    std::vector<ibv_sge> sges(attributes_of(qp).cap.max_recv_sge + 1);
    ibv_recv_wr third{3, nullptr, nullptr, 0};
    ibv_recv_wr second{2, &third, sges.data(), static_cast<int>(sges.size())};
    ibv_recv_wr first{1, &second, nullptr, 0};
    ibv_recv_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_recv(qp, &first, &bad), EINVAL);
    EXPECT_EQ(bad, &second);
    side.expect_explained("recv-sge-limit");
    MUST(move_to(qp, IBV_QPS_ERR));
    side.expect_completion(IBV_WC_WR_FLUSH_ERR, 1);
    side.expect_no_completion();
  });
}

TEST(Posting, ASendSlotIsFreeOnlyOnceACompletionIsPolled) {
  run_link(
      {.cap = {8, 1, 1, 1, 0}},
      [](Link& link) {
        const uint32_t depth = attributes_of(link.qp).cap.max_send_wr;
        const auto write = [&](unsigned flags) {
          return Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, 8)}, link.remote}.flags(flags).try_post(link.qp);
        };
        for (uint32_t i = 0; i < depth; ++i) EXPECT_EQ(write(i == 2 ? IBV_SEND_SIGNALED : 0), 0);
        link.expect_no_event();  // By now all have been carried out, unless a peer on the wire waits for a core.
        EXPECT_EQ(write(0), ENOMEM);
        link.expect_explained("send-queue-full",
                              is_on_wire() ? "7 are unsignalled" : "1 completions wait to be polled");
        link.expect_completion();
        for (int i = 0; i < 3; ++i) EXPECT_EQ(write(0), 0);
        link.expect_no_completion();
        EXPECT_EQ(write(IBV_SEND_SIGNALED), ENOMEM);
      },
      passive);
}

TEST(Posting, AReceiveSlotIsFreeOnlyOnceItsCompletionIsPolled) {
  run_link(
      {.cap = {1, 4, 1, 1, 0}},
      [](Link& link) {
        link.meet();
        Request{IBV_WR_SEND}.post(link.qp);
        link.expect_completion();
        link.meet();
      },
      [](Link& link) {
        for (uint32_t i = 0; i < attributes_of(link.qp).cap.max_recv_wr; ++i) receive(link.qp, {});
        link.meet();
        link.meet();
        EXPECT_EQ(try_receive(link.qp, {}), ENOMEM);
        link.expect_explained("recv-queue-full");
        link.expect_completion();
        EXPECT_EQ(try_receive(link.qp, {}), 0);
        EXPECT_EQ(try_receive(link.qp, {}), ENOMEM);
      });
}

TEST(Posting, SignalAllOverridesTheFlag) {
  run_link(
      {.signal_all = true},
      [](Link& link) {
        Request{IBV_WR_RDMA_WRITE, {}, link.remote}.flags(0).id(5).post(link.qp);
        link.expect_completion(IBV_WC_SUCCESS, 5);
      },
      passive);
}

}  // namespace
}  // namespace uroce::test
