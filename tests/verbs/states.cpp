// The QP state machine.

#include "support/side.h"

namespace uroce::test {
namespace {

struct Transition {
  ibv_qp_state to;
  int required;
  int forbidden;
};

std::vector<Transition> path_to_rts(ibv_qp_type type) {
  const int address = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  const int port = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  if (type == IBV_QPT_UD)
    return {{IBV_QPS_INIT, port | IBV_QP_QKEY, IBV_QP_ACCESS_FLAGS},
            {IBV_QPS_RTR, 0, IBV_QP_AV},
            {IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_TIMEOUT}};
  if (type == IBV_QPT_UC) {
    return {{IBV_QPS_INIT, port | IBV_QP_ACCESS_FLAGS, IBV_QP_QKEY},
            {IBV_QPS_RTR, address, IBV_QP_MIN_RNR_TIMER},
            {IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_RETRY_CNT}};
  }
  return {{IBV_QPS_INIT, port | IBV_QP_ACCESS_FLAGS, IBV_QP_QKEY},
          {IBV_QPS_RTR, address | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN},
          {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
           IBV_QP_PATH_MTU}};
}

ibv_qp_attr sound_attributes(const Side& side, const ibv_qp* qp) {
  return {.path_mtu = IBV_MTU_512,
          .qkey = 5,
          .rq_psn = 0x111,
          .sq_psn = 0x222,
          .dest_qp_num = qp->qp_num,
          .qp_access_flags = IBV_ACCESS_REMOTE_READ,
          .ah_attr = side.path_to(side.address_of(qp).gid),
          .max_rd_atomic = 2,
          .max_dest_rd_atomic = 4,
          .min_rnr_timer = 9,
          .port_num = 1,
          .timeout = 13,
          .retry_cnt = 5,
          .rnr_retry = 6};
}

TEST(States, EachStepNeedsAllOfItsAttributesAndNoOthers) {
  alone([](Side& side) {
    for (const ibv_qp_type type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
      ibv_qp* qp = side.new_qp({.type = type});
      ibv_qp_attr attr = sound_attributes(side, qp);
      for (const auto& [to, required, forbidden] : path_to_rts(type)) {
        const ibv_qp_state from = state_of(qp);
        attr.qp_state = to;
        for (int left = required; left != 0; left &= left - 1)
          EXPECT_EQ(ibv_modify_qp(qp, &attr, IBV_QP_STATE | (required ^ (left & -left))), EINVAL);
        EXPECT_EQ(ibv_modify_qp(qp, &attr, IBV_QP_STATE | required | forbidden), EINVAL);
        EXPECT_EQ(state_of(qp), from);
        EXPECT_EQ(ibv_modify_qp(qp, &attr, IBV_QP_STATE | required), 0);
        EXPECT_EQ(qp->state, to);
      }
    }
    side.expect_explained("qp-attr-missing", "from RESET to INIT needs IBV_QP_PORT");
    side.expect_explained("qp-attr-surplus", "does not allow IBV_QP_QKEY");
  });
}

TEST(States, QueryGivesBackWhatWasSet) {
  alone([](Side& side) {
    ibv_qp* qp = side.new_qp({.signal_all = true});
    ibv_qp_attr set = sound_attributes(side, qp);
    for (const Transition& step : path_to_rts(IBV_QPT_RC)) {
      set.qp_state = step.to;
      MUST(ibv_modify_qp(qp, &set, IBV_QP_STATE | step.required));
    }
    const auto fields = [](const ibv_qp_attr& a) {
      return std::tuple(a.qp_state, a.path_mtu, a.rq_psn, a.sq_psn, a.dest_qp_num, a.qp_access_flags, a.max_rd_atomic,
                        a.max_dest_rd_atomic, a.min_rnr_timer, a.port_num, a.timeout, a.retry_cnt, a.rnr_retry,
                        a.ah_attr.grh.sgid_index, a.ah_attr.grh.dgid.global.interface_id);
    };
    ibv_qp_attr got{};
    ibv_qp_init_attr init{};
    MUST(ibv_query_qp(qp, &got, (IBV_QP_DEST_QPN << 1) - 1, &init));
    EXPECT_EQ(fields(got), fields(set));
    EXPECT_EQ(std::tuple(init.send_cq, init.qp_type, init.sq_sig_all), std::tuple(side.cq, IBV_QPT_RC, 1));
    EXPECT_GE(init.cap.max_send_wr, 64U);
  });
}

TEST(States, CannotBeSkipped) {
  alone([](Side& side) {
    ibv_qp* qp = side.new_qp({.type = IBV_QPT_UD});
    for (const ibv_qp_state state : {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_SQE})
      EXPECT_EQ(move_to(qp, state), EINVAL);
    side.expect_explained("qp-transition", "from RESET to RTR");
    side.to_init(qp);
    MUST(move_to(qp, IBV_QPS_ERR));
    EXPECT_EQ(move_to(qp, IBV_QPS_RTS), EINVAL);
    EXPECT_EQ(move_to(qp, IBV_QPS_RESET), 0);
  });
}

TEST(States, ABadValueChangesNothing) {
  alone([](Side& side) {
    ibv_qp* qp = side.new_qp();
    side.to_init(qp);
    const std::vector<std::function<void(ibv_qp_attr&)>> spoilers{
        [](ibv_qp_attr& attr) { attr.ah_attr.is_global = 0; },
        [](ibv_qp_attr& attr) { attr.ah_attr.port_num = 2; },
        [](ibv_qp_attr& attr) { attr.ah_attr.grh.sgid_index = 31; },
        [](ibv_qp_attr& attr) { attr.path_mtu = static_cast<ibv_mtu>(6); },
        [&](ibv_qp_attr& attr) { attr.max_dest_rd_atomic = side.limits.max_qp_rd_atom + 1; },
        [&](ibv_qp_attr& attr) { attr.pkey_index = side.limits.max_pkeys; },
    };
    for (const auto& spoil : spoilers) {
      ibv_qp_attr attr = sound_attributes(side, qp);
      attr.qp_state = IBV_QPS_RTR;
      spoil(attr);
      EXPECT_NE(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | path_to_rts(IBV_QPT_RC)[1].required), 0)
          << &spoil - spoilers.data();
      EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
      EXPECT_EQ(attributes_of(qp).dest_qp_num, 0U);
    }
    for (const char* rule : {"grh-required", "port-number", "gid-index", "qp-attr-range", "pkey-index"})
      side.expect_explained(rule);
  });
}

TEST(States, ErrorFlushesWhatIsPostedBeforeAndAfter) {
  run_link(
      {},
      [](Link& link) {
        Request{IBV_WR_SEND}.id(1).flags(0).post(link.qp);
        MUST(move_to(link.qp, IBV_QPS_ERR));
        link.expect_completion(IBV_WC_WR_FLUSH_ERR, 1);
        Request{IBV_WR_SEND}.id(2).flags(0).post(link.qp);
        link.expect_completion(IBV_WC_WR_FLUSH_ERR, 2);
        receive(link.qp, {}, 3);
        link.expect_completion(IBV_WC_WR_FLUSH_ERR, 3);
        link.expect_no_event();
      },
      passive);
}

TEST(States, ResetDropsEverythingAndTheQpWorksAgain) {
  const auto reconnect = [](Link& link) {
    MUST(move_to(link.qp, IBV_QPS_RESET));
    link.expect_no_completion();
    const QpOptions options{.psn = 0x999};
    link.connect(link.qp, link.swap(link.address_of(link.qp, options)), options);
  };
  run_link(
      {},
      [&](Link& link) {
        Request{IBV_WR_SEND}.id(1).post(link.qp);
        Request{IBV_WR_SEND}.id(2).post(link.qp);
        link.expect_no_event();
        link.meet();
        reconnect(link);
        Request{IBV_WR_SEND, {link.local.sge(0, 8)}}.id(3).post(link.qp);
        link.expect_completion(IBV_WC_SUCCESS, 3);
      },
      [&](Link& link) {
        receive(link.qp, {}, 1);
        link.meet();
        reconnect(link);
        receive(link.qp, {link.local.sge(0, 8)}, 3);
        link.expect_completion(IBV_WC_SUCCESS, 3);
        EXPECT_EQ(link.local.copy(0, 8), pattern(1, 8));
      });
}

TEST(States, DrainFinishesWhatHasBegunAndHoldsTheRest) {
  run_link(
      {},
      [](Link& link) {
        Request{IBV_WR_SEND}.id(1).post(link.qp);
        link.expect_no_completion();
        ibv_qp_attr attr{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
        MUST(ibv_modify_qp(link.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
        Request{IBV_WR_RDMA_WRITE}.id(2).post(link.qp);
        link.expect_no_event();
        EXPECT_EQ(attributes_of(link.qp).sq_draining, 1);
        link.meet();
        link.expect_event(IBV_EVENT_SQ_DRAINED);
        link.expect_completion(IBV_WC_SUCCESS, 1);
        link.expect_no_completion();
        EXPECT_EQ(attributes_of(link.qp).sq_draining, 0);
        MUST(move_to(link.qp, IBV_QPS_RTS));
        link.expect_completion(IBV_WC_SUCCESS, 2);
      },
      [](Link& link) {
        link.meet();
        receive(link.qp, {});
      });
}

TEST(States, ASendErrorOnUdStopsOnlySending) {
  run_link(
      {.type = IBV_QPT_UD},
      [](Link& link) {
        receive(link.qp, {link.local.sge(0, 64)}, 7);
        link.datagram({{link.local.address(), 8, link.local.mr->lkey ^ 1}}).post(link.qp);
        link.expect_completion(IBV_WC_LOC_PROT_ERR);
        EXPECT_EQ(state_of(link.qp), IBV_QPS_SQE);
        link.datagram({}).post(link.qp);
        link.expect_completion(IBV_WC_WR_FLUSH_ERR);
        link.meet();
        link.expect_completion(IBV_WC_SUCCESS, 7);
        MUST(move_to(link.qp, IBV_QPS_RTS));
        link.datagram({}).post(link.qp);
        link.expect_completion();
      },
      [](Link& link) {
        receive(link.qp, {link.local.sge(0, 64)});
        link.meet();
        link.datagram({}).flags(0).post(link.qp);
        link.expect_completion();
      });
}

}  // namespace
}  // namespace uroce::test
