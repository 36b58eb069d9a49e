// XRC domains, SRQs and QPs.
#include <fcntl.h>

#include "support/side.h"

namespace uroce::test {
namespace {

ibv_xrcd* try_domain(const Side& side, int fd, int flags) {
  side.require((side.limits.device_cap_flags & IBV_DEVICE_XRC) != 0, "XRC");
  ibv_xrcd_init_attr attr{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
  return ibv_open_xrcd(side.context, &attr);
}

struct Inbox {
  uint32_t srq_number;
  Remote memory;
};

// An XRC SRQ with one receive, which goes to the start of the buffer.
Inbox open_inbox(const Side& side, ibv_xrcd* domain, const Buffer& buffer) {
  ibv_srq_init_attr_ex attr{
      nullptr,
      {4, 1, 0},
      IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
      IBV_SRQT_XRC,
      side.pd,
      domain,
      side.cq};
  ibv_srq* srq = MUST(ibv_create_srq_ex(side.context, &attr));
  receive(srq, {buffer.sge(0, 2000)});
  Inbox inbox{0, buffer.remote()};
  MUST(ibv_get_srq_num(srq, &inbox.srq_number));
  return inbox;
}

ibv_qp* new_receive_qp(const Side& side, ibv_xrcd* domain) {
  ibv_qp_init_attr_ex attr{.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
  return MUST(ibv_create_qp_ex(side.context, &attr));
}

ibv_qp* try_open_qp(const Side& side, ibv_xrcd* domain, uint32_t qpn) {
  ibv_qp_open_attr attr{IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, qpn, domain, nullptr,
                        IBV_QPT_XRC_RECV};
  return ibv_open_qp(side.context, &attr);
}

TEST(Xrc, OneQpReachesSrqsInTwoProcessesOfADomain) {
  const int file = fileno(MUST(std::tmpfile()));
  const auto expect_traffic = [](const Side& side, const Buffer& buffer, uint32_t qpn) {
    const ibv_wc wc = side.expect_completion();
    EXPECT_EQ(std::pair(wc.byte_len, wc.qp_num), std::pair(2000U, qpn));
    EXPECT_TRUE(holds(buffer.copy(0, 2000), pattern(1, 2000)));
    EXPECT_EQ(buffer.copy(2000, 8), pattern(1, 8));
    EXPECT_EQ(buffer.word(2048), 5U);
  };
  run_sides({[&](Side& side) {
               ibv_xrcd* domain = MUST(try_domain(side, file, O_CREAT));
               const Buffer buffer = side.buffer(kPage);
               ibv_qp* qp = new_receive_qp(side, domain);
               side.connect(qp, side.swap(side.address_of(qp), 0));
               side.tell(qp->qp_num, 1);
               side.tell(std::array{open_inbox(side, domain, buffer), side.hear<Inbox>(1)}, 0);
               expect_traffic(side, buffer, qp->qp_num);
             },
             [](Side& side) {
               ibv_qp* qp = side.new_qp({.type = IBV_QPT_XRC_SEND});
               side.connect(qp, side.swap(side.address_of(qp)));
               const Buffer data = side.buffer(kPage);
               data.put(0, pattern(1, 2000));
               for (const Inbox& inbox : side.hear<std::array<Inbox, 2>>()) {
                 Request{IBV_WR_RDMA_WRITE, {data.sge(0, 8)}, inbox.memory + 2000}.via_srq(inbox.srq_number).post(qp);
                 Request{IBV_WR_RDMA_READ, {data.sge(3000, 8)}, inbox.memory + 2000}.via_srq(inbox.srq_number).post(qp);
                 Request{IBV_WR_ATOMIC_FETCH_AND_ADD, {data.sge(2048, 8)}, inbox.memory + 2048}
                     .operands(5)
                     .via_srq(inbox.srq_number)
                     .post(qp);
                 Request{IBV_WR_SEND, {data.sge(0, 2000)}}.via_srq(inbox.srq_number).post(qp);
                 for (int i = 0; i < 4; ++i) side.expect_completion();
                 EXPECT_EQ(data.copy(3000, 8), pattern(1, 8));
               }
             },
             [&](Side& side) {
               const auto qpn = side.hear<uint32_t>();
               const Buffer buffer = side.buffer(kPage);
               side.tell(open_inbox(side, MUST(try_domain(side, file, 0)), buffer));
               expect_traffic(side, buffer, qpn);
             }});
}

TEST(Xrc, AnSrqOfAnotherDomainIsAnInvalidRequest) {
  run_sides({[](Side& side) {
               ibv_qp* qp = new_receive_qp(side, MUST(try_domain(side, -1, O_CREAT)));
               side.connect(qp, side.swap(side.address_of(qp)));
               side.tell(open_inbox(side, MUST(try_domain(side, -1, O_CREAT)), side.buffer(kPage)));
               EXPECT_EQ(side.expect_event(IBV_EVENT_QP_REQ_ERR).element.qp, qp);
               side.expect_explained("xrc-srq");
             },
             [](Side& side) {
               ibv_qp* qp = side.new_qp({.type = IBV_QPT_XRC_SEND});
               side.connect(qp, side.swap(side.address_of(qp)));
               Request{IBV_WR_SEND}.via_srq(side.hear<Inbox>().srq_number).post(qp);
               side.expect_completion(IBV_WC_REM_INV_REQ_ERR);
               side.expect_refusal_explained("xrc-srq");
             }});
}

TEST(Xrc, AReceiveQpLivesUntilItsLastHandleIsGone) {
  const int file = fileno(MUST(std::tmpfile()));
  run_sides({[&](Side& side) {
               ibv_xrcd* domain = MUST(try_domain(side, file, O_CREAT));
               ibv_qp* qp = new_receive_qp(side, domain);
               const uint32_t qpn = qp->qp_num;
               EXPECT_EQ(ibv_close_xrcd(domain), EBUSY);
               EXPECT_EQ(Request{IBV_WR_SEND}.try_post(qp), EINVAL);
               side.swap(qpn, 1);
               side.meet(1);
               EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
               MUST(ibv_destroy_qp(qp));
               side.meet(1);
               side.meet(1);
               EXPECT_EQ(refusal(try_open_qp(side, domain, qpn)), EINVAL);
               EXPECT_EQ(ibv_close_xrcd(domain), 0);
             },
             [](Side& /*on_the_other_host*/) {},
             [&](Side& side) {
               const uint32_t qpn = side.swap(0U);
               EXPECT_EQ(refusal(try_open_qp(side, MUST(try_domain(side, -1, O_CREAT)), qpn)), EINVAL);
               ibv_qp* qp = MUST(try_open_qp(side, MUST(try_domain(side, file, 0)), qpn));
               side.to_init(qp);
               side.meet();
               side.meet();
               EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
               MUST(ibv_destroy_qp(qp));
               side.meet();
             }});
}

TEST(Xrc, ADomainOnAFileExistsWhileSomeoneHasItOpen) {
  alone([](Side& side) {
    const int file = fileno(MUST(std::tmpfile()));
    EXPECT_EQ(refusal(try_domain(side, file, 0)), EAGAIN);
    ibv_xrcd* domain = MUST(try_domain(side, file, O_CREAT | O_EXCL));
    EXPECT_EQ(refusal(try_domain(side, file, O_CREAT | O_EXCL)), EINVAL);
    MUST(ibv_close_xrcd(domain));
    EXPECT_EQ(refusal(try_domain(side, file, 0)), EAGAIN);
  });
}

}  // namespace
}  // namespace uroce::test
