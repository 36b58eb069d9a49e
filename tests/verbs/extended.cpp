// The ibv_wr_ calls, extended CQs, and thread and parent domains.

#include "support/side.h"

namespace uroce::test {
namespace {

constexpr uint64_t kCommonOps = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
                                IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
                                IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;

ibv_qp_ex* begin(ibv_qp* plain) {
  ibv_qp_ex* qp = MUST(ibv_qp_to_qp_ex(plain));
  ibv_wr_start(qp);
  qp->wr_flags = IBV_SEND_SIGNALED;
  return qp;
}

void set_sge(ibv_qp_ex* qp, const ibv_sge& sge) { ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length); }

TEST(Extended, BuildersDoEachOperation) {
  run_link(
      {.send_ops = kCommonOps},
      [](Link& link) {
        link.meet();
        const auto [address, rkey] = link.remote;
        ibv_qp_ex* qp = begin(link.qp);
        Bytes scratch = pattern(1, 16);
        const std::array buffers{ibv_data_buf{scratch.data(), 6}, ibv_data_buf{&scratch[6], 10}};
        const std::array sges{link.local.sge(0, 6), link.local.sge(6, 10)};
        ibv_wr_send(qp), ibv_wr_set_inline_data_list(qp, buffers.size(), buffers.data());
        ibv_wr_send_imm(qp, 7), ibv_wr_set_sge_list(qp, sges.size(), sges.data());
        ibv_wr_rdma_write_imm(qp, rkey, address + 32, 8), ibv_wr_set_inline_data(qp, scratch.data(), 16);
        std::ranges::fill(scratch, 0);
        ibv_wr_rdma_write(qp, rkey, address + 48), set_sge(qp, link.local.sge(0, 16));
        ibv_wr_atomic_fetch_add(qp, rkey, address + 64, 2), set_sge(qp, link.local.sge(104, 8));
        ibv_wr_atomic_cmp_swp(qp, rkey, address + 64, 3, 9), set_sge(qp, link.local.sge(112, 8));
        qp->wr_id = 77;
        ibv_wr_rdma_read(qp, rkey, address), set_sge(qp, link.local.sge(200, 72));
        ASSERT_EQ(ibv_wr_complete(qp), 0);
        for (int i = 0; i < 6; ++i) link.expect_completion();
        link.expect_completion(IBV_WC_SUCCESS, 77);
        // The two SENDs need not be in memory until their completions are polled.
        for (size_t i = 2; i < 4; ++i) EXPECT_EQ(link.local.copy(200 + 16 * i, 16), pattern(1, 16)) << i;
        EXPECT_EQ(std::tuple(link.local.word(104).load(), link.local.word(112).load(), link.local.word(264).load()),
                  std::tuple(1U, 3U, 9U));
      },
      [](Link& link) {
        link.local.word(64) = 1;
        for (size_t i = 0; i < 3; ++i) receive(link.qp, {link.local.sge(16 * i, 16)});
        link.meet();
        link.expect_completion();
        EXPECT_EQ(link.expect_completion().imm_data, 7U);
        for (size_t i = 0; i < 2; ++i) EXPECT_EQ(link.local.copy(16 * i, 16), pattern(1, 16)) << i;
        EXPECT_EQ(link.expect_completion().imm_data, 8U);
      });
}

TEST(Extended, BuildersBindInvalidateAndSendWithInvalidate) {
  alone([](Side& side) {
    ibv_qp* plain =
        side.new_qp({.send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV});
    side.connect(plain, side.address_of(plain));
    const Buffer buffer = side.buffer(64, kAllRights | IBV_ACCESS_MW_BIND);
    ibv_mw* window = MUST(ibv_alloc_mw(side.pd, IBV_MW_TYPE_2));
    const ibv_mw_bind_info info{buffer.mr, buffer.address(), 64, IBV_ACCESS_REMOTE_READ};
    const uint32_t first = ibv_inc_rkey(window->rkey);
    receive(plain, {});
    ibv_qp_ex* qp = begin(plain);
    ibv_wr_bind_mw(qp, window, first, &info);
    window->rkey = first;
    ibv_wr_local_inv(qp, first);
    ibv_wr_bind_mw(qp, window, ibv_inc_rkey(first), &info);
    ibv_wr_send_inv(qp, ibv_inc_rkey(first)), ibv_wr_set_sge_list(qp, 0, nullptr);
    ASSERT_EQ(ibv_wr_complete(qp), 0);
    for (int i = 0; i < 5; ++i) side.expect_completion();
    EXPECT_EQ(ibv_dereg_mr(buffer.mr), 0);
  });
}

TEST(Extended, AbortAndAFailedCompleteLeaveNothingPosted) {
  run_link(
      {.send_ops = IBV_QP_EX_WITH_RDMA_WRITE},
      [](Link& link) {
        const auto begin_with_write = [&](uint64_t offset) {
          ibv_qp_ex* qp = begin(link.qp);
          qp->wr_id = offset;
          ibv_wr_rdma_write(qp, link.remote.rkey, link.remote.address + offset), set_sge(qp, link.local.sge(0, 8));
          return qp;
        };
        ibv_wr_abort(begin_with_write(0));
        ibv_qp_ex* qp = begin_with_write(0);
        ibv_wr_rdma_write(qp, link.remote.rkey, link.remote.address),
            ibv_wr_set_inline_data(qp, link.local.bytes.data(), 2000);
        EXPECT_NE(ibv_wr_complete(qp), 0);
        EXPECT_EQ(ibv_wr_complete(begin_with_write(8)), 0);
        link.expect_completion(IBV_WC_SUCCESS, 8);
        link.expect_no_completion();
        link.meet();
      },
      [](Link& link) {
        link.meet();
        EXPECT_EQ(link.local.copy(0, 8), pattern(2, 8));
      });
}

TEST(Extended, OnlyOperationsThatWereAskedForAndExist) {
  run_configured({{"UROCE_PROFILE", "generic"}}, {[](Side& side) {
                   ibv_qp_init_attr_ex attr{.send_cq = side.cq,
                                            .recv_cq = side.cq,
                                            .qp_type = IBV_QPT_UD,
                                            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                            .pd = side.pd};
                   for (const uint64_t flags : {uint64_t{IBV_QP_EX_WITH_RDMA_READ}, uint64_t{1} << 40}) {
                     attr.send_ops_flags = flags;
                     EXPECT_EQ(refusal(ibv_create_qp_ex(side.context, &attr)), EOPNOTSUPP);
                   }
                   EXPECT_EQ(ibv_qp_to_qp_ex(side.new_qp()), nullptr);
                   ibv_qp* plain = side.new_qp({.send_ops = IBV_QP_EX_WITH_SEND});
                   side.connect(plain, side.address_of(plain));
                   ibv_qp_ex* qp = begin(plain);
                   ibv_wr_rdma_write(qp, 0, 0);
                   EXPECT_EQ(ibv_wr_complete(qp), EINVAL);
                   side.expect_explained("send-builder");
                 }});
}

TEST(Extended, AtomicWriteStoresEightAlignedBytes) {
  run_link(
      {.send_ops = IBV_QP_EX_WITH_ATOMIC_WRITE},
      [](Link& link) {
        for (const size_t offset : {size_t{8}, kPage, size_t{4}}) {
          ibv_qp_ex* qp = begin(link.qp);
          ibv_wr_atomic_write(qp, link.remote.rkey, link.remote.address + offset, link.local.bytes.data());
          MUST(ibv_wr_complete(qp));
          const ibv_wc wc = link.expect_completion(offset == 4 ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS);
          EXPECT_TRUE(offset == 4 || wc.opcode == IBV_WC_ATOMIC_WRITE);
        }
        link.meet();
      },
      [](Link& link) {
        link.meet();
        EXPECT_EQ(link.local.copy(0, 8), pattern(2, 8));
        EXPECT_EQ(link.local.copy(8, 8), pattern(1, 8));
        EXPECT_EQ(link.local.copy(kPage, 8), pattern(1, 8));
      });
}

// From rdma-core 45, which is newer than Debian 12's header.
constexpr uint64_t kWithFlush = 1 << 11;
constexpr unsigned kFlushRight = 1 << 8;
constexpr int kWcFlush = 8;
constexpr uint8_t kToGlobal = 1;
constexpr uint8_t kToPersistent = 2;

void post_flush(const Link& link, Remote remote, uint8_t type, uint8_t level) {
  using Flush = void (*)(ibv_qp_ex*, uint32_t rkey, uint64_t address, size_t length, uint8_t type, uint8_t level);
  ibv_qp_ex* qp = begin(link.qp);
  (*reinterpret_cast<Flush*>(&qp->wr_atomic_write + 1))(qp, remote.rkey, remote.address, 64, type, level);
  MUST(ibv_wr_complete(qp));
}

void offer_flushable(Link& link) { link.tell(link.buffer(64, kAllRights | kFlushRight).remote()); }

TEST(Extended, FlushNeedsItsRight) {
  run_link(
      {.send_ops = kWithFlush, .rights = kAllRights | kFlushRight},
      [](Link& link) {
        const auto flushable = link.hear<Remote>();
        for (const uint8_t level : {0, 1}) {
          post_flush(link, flushable, kToGlobal, level);
          EXPECT_EQ(link.expect_completion().opcode, kWcFlush);
        }
        post_flush(link, link.remote, kToGlobal, 0);
        link.expect_completion(IBV_WC_REM_ACCESS_ERR);
      },
      offer_flushable);
}

TEST(Extended, FlushToPersistenceIsRefusedByTheTarget) {
  for (const uint8_t level : {0, 1}) {
    run_link(
        {.send_ops = kWithFlush, .rights = kAllRights | kFlushRight},
        [&](Link& link) {
          post_flush(link, link.hear<Remote>(), kToPersistent, level);
          link.expect_completion(IBV_WC_REM_ACCESS_ERR);
          link.expect_refusal_explained("key-right");
        },
        offer_flushable);
  }
}

TEST(Extended, ACqReportsFieldsAndTimestamps) {
  const auto body = [](Side& side) {
    ibv_cq_init_attr_ex attr{.cqe = 8,
                             .wc_flags = uint64_t{IBV_WC_STANDARD_FLAGS} | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    ibv_cq_ex* cq = ibv_create_cq_ex(side.context, &attr);
    ibv_values_ex clock{IBV_VALUES_MASK_RAW_CLOCK, {}};
    side.require(cq != nullptr && ibv_query_rt_values_ex(side.context, &clock) == 0, "completion timestamps");
    const auto before = static_cast<uint64_t>(clock.raw_clock.tv_nsec);
    ibv_poll_cq_attr poll{};
    EXPECT_EQ(ibv_start_poll(cq, &poll), ENOENT);
    const Link link =
        link_up(side, {.type = IBV_QPT_UD, .cq = ibv_cq_ex_to_cq(cq), .send_ops = IBV_QP_EX_WITH_SEND_WITH_IMM}, 1);
    receive(link.qp, {link.local.sge(100, 100)}, 5);
    link.meet();
    ibv_qp_ex* qp = begin(link.qp);
    ibv_wr_send_imm(qp, 3), set_sge(qp, link.local.sge(0, 10)), ibv_wr_set_ud_addr(qp, link.ah, link.peer.qpn, kQkey);
    MUST(ibv_wr_complete(qp));
    std::vector<uint64_t> stamps;
    ASSERT_TRUE(eventually([&] {
      if (ibv_start_poll(cq, &poll) != 0) return false;
      do {
        EXPECT_EQ(std::pair(cq->status, ibv_wc_read_qp_num(cq)), std::pair(IBV_WC_SUCCESS, link.qp->qp_num));
        stamps.push_back(ibv_wc_read_completion_ts(cq));
        if (ibv_wc_read_opcode(cq) != IBV_WC_RECV) continue;
        EXPECT_EQ(std::tuple(cq->wr_id, ibv_wc_read_byte_len(cq), ibv_wc_read_imm_data(cq), ibv_wc_read_src_qp(cq)),
                  std::tuple(5U, 50U, 3U, link.peer.qpn));
      } while (ibv_next_poll(cq) == 0);
      ibv_end_poll(cq);
      return stamps.size() == 2;
    }));
    MUST(ibv_query_rt_values_ex(side.context, &clock));
    EXPECT_THAT(stamps, testing::Each(testing::AllOf(testing::Gt(before),
                                                     testing::Lt(static_cast<uint64_t>(clock.raw_clock.tv_nsec)))));
  };
  run_sides({body, body});
}

TEST(Extended, AParentDomainSharesItsPdsKeys) {
  run_sides({[](Side& side) {
               ibv_td_init_attr thread_attr{};
               ibv_td* thread_domain = ibv_alloc_td(side.context, &thread_attr);
               side.require(thread_domain != nullptr, "thread domains");
               ibv_parent_domain_init_attr attr{.pd = side.pd, .td = thread_domain};
               ibv_pd* parent = MUST(ibv_alloc_parent_domain(side.context, &attr));
               const Link link = link_up(side, {.pd = parent}, 1);
               Request{IBV_WR_RDMA_READ, {link.local.sge(0, 64)}, link.remote}.post(link.qp);
               link.expect_completion();
               EXPECT_EQ(link.local.copy(0, 64), pattern(2, 64));
               EXPECT_EQ(ibv_dealloc_td(thread_domain), EBUSY);
               EXPECT_EQ(ibv_dealloc_pd(parent), EBUSY);
               MUST(ibv_destroy_qp(link.qp));
               EXPECT_EQ(ibv_dealloc_pd(parent), 0);
               EXPECT_EQ(ibv_dealloc_td(thread_domain), 0);
             },
             [](Side& side) { link_up(side, {}, 2); }});
}

}  // namespace
}  // namespace uroce::test
