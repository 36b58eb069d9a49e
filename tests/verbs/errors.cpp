// The status and the event at each end of each error, and the flush that follows.

#include "support/side.h"

namespace uroce::test {
namespace {

struct Fault {
  const char* name;
  ibv_wr_opcode opcode;
  // Spoils the request. `limited` is a region of the responder that grants nothing.
  std::function<void(Link&, ibv_sge& local, Remote& remote, Remote limited)> spoil;
  ibv_wc_status status;
  std::optional<ibv_event_type> responder_event;
  const char* rule;
};
void PrintTo(const Fault& fault, std::ostream* out) { *out << fault.name; }

void bad_lkey(Link&, ibv_sge& local, Remote&, Remote) { local.lkey ^= 1; }
void past_local_end(Link&, ibv_sge& local, Remote&, Remote) { local.addr += kLinkBytes - 7; }
void local_other_pd(Link& link, ibv_sge& local, Remote&, Remote) {
  local = link.buffer(8, kAllRights, MUST(ibv_alloc_pd(link.context))).sge(0, 8);
}
void local_read_only(Link& link, ibv_sge& local, Remote&, Remote) { local = link.buffer(8, 0).sge(0, 8); }
void bad_rkey(Link&, ibv_sge&, Remote& remote, Remote) { remote.rkey ^= 1; }
void both_keys(Link&, ibv_sge& local, Remote& remote, Remote) { local.lkey ^= 1, remote.rkey ^= 1; }
void past_remote_end(Link&, ibv_sge&, Remote& remote, Remote) { remote.address += kLinkBytes - 7; }
void before_remote_start(Link&, ibv_sge&, Remote& remote, Remote) { remote.address -= 8; }
void wraps_around(Link&, ibv_sge&, Remote& remote, Remote) { remote.address = UINT64_MAX - 3; }
void no_right(Link&, ibv_sge&, Remote& remote, Remote limited) { remote = limited; }
void misaligned(Link&, ibv_sge&, Remote& remote, Remote) { remote.address += 4; }
void misaligned_bad_rkey(Link&, ibv_sge&, Remote& remote, Remote) { remote.address += 4, remote.rkey ^= 1; }

constexpr auto kWrite = IBV_WR_RDMA_WRITE;
constexpr auto kRead = IBV_WR_RDMA_READ;
constexpr auto kAdd = IBV_WR_ATOMIC_FETCH_AND_ADD;
constexpr auto kAccessEvent = IBV_EVENT_QP_ACCESS_ERR;

class Errors : public testing::TestWithParam<Fault> {};
INSTANTIATE_TEST_SUITE_P(
    , Errors,
    testing::ValuesIn(std::vector<Fault>{
        {"SendBadLkey", IBV_WR_SEND, bad_lkey, IBV_WC_LOC_PROT_ERR, {}, "key-unknown"},
        {"WritePastLocalEnd", kWrite, past_local_end, IBV_WC_LOC_PROT_ERR, {}, "key-range"},
        {"WriteLkeyOfOtherPd", kWrite, local_other_pd, IBV_WC_LOC_PROT_ERR, {}, "key-domain"},
        {"WriteBothKeysBad", kWrite, both_keys, IBV_WC_LOC_PROT_ERR, {}, "key-unknown"},
        {"ReadBadLkey", kRead, bad_lkey, IBV_WC_LOC_PROT_ERR, {}, "key-unknown"},
        {"ReadIntoReadOnly", kRead, local_read_only, IBV_WC_LOC_PROT_ERR, {}, "key-right"},
        {"ReadBothKeysBad", kRead, both_keys, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-unknown"},
        {"WriteBadRkey", kWrite, bad_rkey, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-unknown"},
        {"WritePastEnd", kWrite, past_remote_end, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-range"},
        {"WriteWrapsAround", kWrite, wraps_around, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-range"},
        {"WriteWithoutRight", kWrite, no_right, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-right"},
        {"ReadBeforeStart", kRead, before_remote_start, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-range"},
        {"ReadWithoutRight", kRead, no_right, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-right"},
        {"AtomicWithoutRight", kAdd, no_right, IBV_WC_REM_ACCESS_ERR, kAccessEvent, "key-right"},
        {"AtomicMisaligned", kAdd, misaligned, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR, "atomic-alignment"},
        {"AtomicMisalignedAndBadRkey", kAdd, misaligned_bad_rkey, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR,
         "atomic-alignment"},
    }),
    testing::PrintToStringParamName());

TEST_P(Errors, FailThenFlushInOrderAndChangeNothing) {
  const Fault& fault = GetParam();
  run_link(
      {},
      [&](Link& link) {
        ibv_sge local = link.local.sge(0, 8);
        Remote remote = link.remote;
        fault.spoil(link, local, remote, link.hear<Remote>());
        receive(link.qp, {}, 10);
        const auto good = Request{kWrite, {link.local.sge(0, 8)}, link.remote};
        ASSERT_EQ(post_chain(link.qp, {Request{kWrite}.id(1), Request{fault.opcode, {local}, remote}.id(2).flags(0),
                                       Request{good}.id(3).flags(IBV_SEND_FENCE), Request{good}.id(4)})
                      .first,
                  0);
        std::vector<std::pair<uint64_t, ibv_wc_status>> seen;
        for (int i = 0; i < 5; ++i) {
          const ibv_wc wc = link.completion();
          seen.emplace_back(wc.wr_id, wc.status);
        }
        EXPECT_EQ(std::erase(seen, std::pair{uint64_t{10}, IBV_WC_WR_FLUSH_ERR}), 1U);
        EXPECT_EQ(seen,
                  (decltype(seen){
                      {1, IBV_WC_SUCCESS}, {2, fault.status}, {3, IBV_WC_WR_FLUSH_ERR}, {4, IBV_WC_WR_FLUSH_ERR}}));
        EXPECT_EQ(state_of(link.qp), IBV_QPS_ERR);
        EXPECT_TRUE(holds(link.local.bytes, pattern(1, kLinkBytes)));
        fault.responder_event ? link.expect_refusal_explained(fault.rule) : link.expect_explained(fault.rule);
        link.meet();
      },
      [&](Link& link) {
        receive(link.qp, {link.local.sge(0, 8)}, 20);
        link.tell(link.buffer(8, IBV_ACCESS_LOCAL_WRITE).remote());
        link.meet();
        if (fault.responder_event) {
          EXPECT_EQ(link.expect_event(*fault.responder_event).element.qp, link.qp);
          link.expect_completion(IBV_WC_WR_FLUSH_ERR, 20);
          link.expect_explained(fault.rule);
        }
        EXPECT_EQ(state_of(link.qp), fault.responder_event ? IBV_QPS_ERR : IBV_QPS_RTS);
        EXPECT_TRUE(holds(link.local.bytes, pattern(2, kLinkBytes)));
      });
}

void expect_receive_error(Request request, const std::function<ibv_sge(Link&)>& make_receive, ibv_wc_status sender,
                          ibv_wc_status receiver, const char* rule) {
  run_link(
      {},
      [&](Link& link) {
        link.meet();
        Request{request.wr().opcode, {link.local.sge(0, 100)}, {link.remote.address, link.remote.rkey ^ 1}}.post(
            link.qp);
        link.expect_completion(sender);
        link.expect_refusal_explained(rule);
      },
      [&](Link& link) {
        receive(link.qp, {make_receive(link)}, 1);
        receive(link.qp, {}, 2);
        link.meet();
        link.expect_completion(receiver, 1);
        link.expect_completion(IBV_WC_WR_FLUSH_ERR, 2);
        link.expect_no_event();
        link.expect_explained(rule);
      });
}

TEST(ErrorsAtReceive, TooShort) {
  expect_receive_error(
      Request{IBV_WR_SEND}, [](Link& link) { return link.local.sge(0, 99); }, IBV_WC_REM_INV_REQ_ERR,
      IBV_WC_LOC_LEN_ERR, "recv-too-short");
}

TEST(ErrorsAtReceive, NotWritable) {
  expect_receive_error(
      Request{IBV_WR_SEND}, [](Link& link) { return link.buffer(100, 0).sge(0, 100); }, IBV_WC_REM_OP_ERR,
      IBV_WC_LOC_PROT_ERR, "key-right");
}

TEST(ErrorsAtReceive, WriteWithImmediateAndABadKey) {
  expect_receive_error(
      Request{IBV_WR_RDMA_WRITE_WITH_IMM}, [](Link& link) { return link.local.sge(0, 0); }, IBV_WC_REM_ACCESS_ERR,
      IBV_WC_LOC_ACCESS_ERR, "key-unknown");
}

TEST(ErrorsAtQp, TheQpsOwnRightsCountToo) {
  for (const auto opcode : {kWrite, kRead, kAdd}) {
    run_link(
        {}, {.rights = 0},
        [&](Link& link) {
          Request{opcode, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
          link.expect_completion(IBV_WC_REM_INV_REQ_ERR);
          link.expect_refusal_explained("qp-right");
        },
        [](Link& link) { link.expect_event(IBV_EVENT_QP_REQ_ERR), link.expect_explained("qp-right"); });
  }
}

TEST(ErrorsAtQp, AResponderWithNoReadDepthRefusesReads) {
  run_link(
      {}, {.responder_depth = 0},
      [](Link& link) {
        Request{kRead, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
        link.expect_completion(IBV_WC_REM_INV_REQ_ERR);
        link.expect_refusal_explained("read-depth");
      },
      [](Link& link) { link.expect_explained("read-depth"); });
}

TEST(ErrorsAtQp, UnequalPathMtusFailOnlyMessagesThatShowIt) {
  run_link(
      {.mtu = IBV_MTU_1024}, {.mtu = IBV_MTU_512},
      [](Link& link) {
        Request{kWrite, {link.local.sge(0, 512)}, link.remote}.post(link.qp);
        link.expect_completion();
        Request{kWrite, {link.local.sge(0, 2000)}, link.remote}.post(link.qp);
        link.expect_completion(IBV_WC_REM_INV_REQ_ERR);
        link.expect_refusal_explained("path-mtu");
      },
      [](Link& link) { link.expect_explained("path-mtu"); });
}

TEST(ErrorsOnUc, TheSenderNeverHearsAndTheReceiverGoesOn) {
  run_link(
      {.type = IBV_QPT_UC},
      [](Link& link) {
        Request{IBV_WR_SEND, {link.local.sge(0, 1)}}.post(link.qp);
        Request{kWrite, {link.local.sge(0, 8)}, {link.remote.address, link.remote.rkey ^ 1}}.post(link.qp);
        link.expect_completion();
        link.expect_completion();
        link.expect_no_event();
        link.meet();
        link.meet();
        Request{IBV_WR_SEND}.post(link.qp);
        link.expect_completion();
      },
      [](Link& link) {
        link.meet();
        receive(link.qp, {link.local.sge(0, 8)});
        link.meet();
        EXPECT_EQ(link.expect_completion().byte_len, 0U);
        EXPECT_TRUE(holds(link.local.bytes, pattern(2, kLinkBytes)));
      });
}

}  // namespace
}  // namespace uroce::test
