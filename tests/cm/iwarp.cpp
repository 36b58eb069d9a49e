// Connections under the iWARP profiles.
#include <csignal>

#include "peer.h"

namespace uroce::test {
namespace {

class Iwarp : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { setenv("UROCE_PROFILE", GetParam(), 1); }
  void TearDown() override {
    unsetenv("UROCE_PROFILE");
    unsetenv("UROCE_SET");
  }
};
INSTANTIATE_TEST_SUITE_P(Profiles, Iwarp, testing::Values("cxgb4", "erdma"));

using ConnectedBody = std::function<void(Peer&, rdma_cm_id*)>;
void run_connected(const ConnectedBody& passive, const ConnectedBody& active) {
  run_peers({[&](Peer& peer) {
               peer.listener();
               passive(peer, peer.accept_one());
             },
             [&](Peer& peer) { active(peer, peer.connect_to(peer.hear<uint16_t>())); }});
}

Buffer memory_of(const rdma_cm_id* id, unsigned access = kReadWrite) {
  const auto page = map_pages(kPage);
  return {page, MUST(ibv_reg_mr(id->pd, page.data(), page.size(), access))};
}

ibv_event_type next_async_event(ibv_context* context) {
  ibv_async_event event{.event_type = IBV_EVENT_DEVICE_FATAL};
  if (is_readable(context->async_fd, kPatience) && ibv_get_async_event(context, &event) == 0)
    ibv_ack_async_event(&event);
  return event.event_type;
}

TEST_P(Iwarp, PrivateDataArrivesAtItsOwnLength) {
  static constexpr std::array<uint8_t, 6> kLengths{0, 10, 56, 100, 197, 252};
  run_peers({[](Peer& peer) {
               peer.listener();
               for (const uint8_t length : kLengths) {
                 const Bytes answer = pattern(2, length);
                 const CmEvent first = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
                 EXPECT_EQ(first.private_data, pattern(1, length));
                 MUST(rdma_reject(first.id, answer.data(), length));
                 rdma_cm_id* id = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
                 add_qp(id);
                 rdma_conn_param param{answer.data(), length};
                 MUST(rdma_accept(id, &param));
                 EXPECT_THAT(peer.expect(RDMA_CM_EVENT_ESTABLISHED).private_data, testing::IsEmpty());
               }
             },
             [](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               for (const uint8_t length : kLengths) {
                 for (const bool is_accepted : {false, true}) {
                   rdma_cm_id* id = peer.resolved(port);
                   add_qp(id);
                   const Bytes data = pattern(1, 253);
                   rdma_conn_param param{data.data(), 253};
                   EXPECT_EQ(failure(rdma_connect(id, &param)), EINVAL);
                   const Bytes sent = pattern(1, length);
                   param = {sent.data(), length};
                   MUST(rdma_connect(id, &param));
                   const CmEvent answer = is_accepted ? peer.expect(RDMA_CM_EVENT_ESTABLISHED)
                                                      : peer.expect(RDMA_CM_EVENT_REJECTED, -ECONNREFUSED);
                   EXPECT_EQ(answer.private_data, pattern(2, length));
                 }
               }
             }});
}

TEST_P(Iwarp, NoListenerRefusesTheConnection) {
  run_peers({[](Peer& peer) { peer.listener(); },
             [](Peer& peer) {
               rdma_cm_id* id = peer.resolved(peer.hear<uint16_t>() ^ 1);
               add_qp(id);
               MUST(rdma_connect(id, nullptr));
               peer.expect(RDMA_CM_EVENT_REJECTED, -ECONNREFUSED);
               expect_cm_explained("cm-no-listener", "nothing listens");
             }});
}

TEST_P(Iwarp, AProgramsOwnQpFollowsTheConnection) {
  const auto own_qp = [](rdma_cm_id* id) {
    ibv_cq* cq = MUST(ibv_create_cq(id->verbs, 8, nullptr, nullptr, 0));
    ibv_qp_init_attr attr{nullptr, cq, cq, nullptr, {2, 2, 1, 1, 0}, IBV_QPT_RC, 1};
    ibv_qp* qp = MUST(ibv_create_qp(id->pd, &attr));
    EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
    EXPECT_EQ(move_to(qp, IBV_QPS_RTS), EINVAL);
    expect_cm_explained("iwarp-needs-cm", "only a connection takes it to RTS");
    receive(qp, {});
    return qp;
  };
  run_peers({[&](Peer& peer) {
               peer.listener();
               rdma_cm_id* id = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
               ibv_qp* qp = own_qp(id);
               rdma_conn_param param{.qp_num = qp->qp_num};
               MUST(rdma_accept(id, &param));
               peer.expect(RDMA_CM_EVENT_ESTABLISHED);
               EXPECT_EQ(state_of(qp), IBV_QPS_RTS);
               peer.meet();
               EXPECT_EQ(next_completion(qp->recv_cq).status, IBV_WC_SUCCESS);
               peer.meet();
               MUST(ibv_destroy_qp(qp));
               peer.expect(RDMA_CM_EVENT_DISCONNECTED, -ECONNRESET);
             },
             [&](Peer& peer) {
               rdma_cm_id* id = peer.resolved(peer.hear<uint16_t>());
               ibv_qp* qp = own_qp(id);
               rdma_conn_param param{.qp_num = qp->qp_num + 1};
               EXPECT_EQ(failure(rdma_connect(id, &param)), EINVAL);
               param.qp_num = qp->qp_num;
               MUST(rdma_connect(id, &param));
               peer.meet();  // The other side is established before we have looked.
               peer.expect(RDMA_CM_EVENT_ESTABLISHED);
               EXPECT_EQ(move_to(qp, IBV_QPS_RESET), EINVAL);
               Request{IBV_WR_SEND}.post(qp);
               EXPECT_EQ(next_completion(qp->send_cq).status, IBV_WC_SUCCESS);
               peer.meet();
               peer.expect(RDMA_CM_EVENT_DISCONNECTED, -ECONNRESET);
               EXPECT_EQ(next_completion(qp->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
               EXPECT_EQ(state_of(qp), IBV_QPS_ERR);
             }});
}

TEST_P(Iwarp, OneDisconnectEndsBothSides) {
  const auto expect_end = [](const Peer& peer, rdma_cm_id* id) {
    peer.expect(RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(next_completion(id->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(state_of(id->qp), IBV_QPS_INIT);
    EXPECT_FALSE(is_readable(peer.channel->fd, 700ms));  // No TIMEWAIT_EXIT.
  };
  run_connected(
      [&](Peer& peer, rdma_cm_id* id) {
        receive(id->qp, {});
        peer.meet();
        MUST(rdma_disconnect(id));
        expect_end(peer, id);
      },
      [&](Peer& peer, rdma_cm_id* id) {
        receive(id->qp, {});
        peer.meet();
        expect_end(peer, id);
      });
}

TEST_P(Iwarp, ASendBeforeItsReceiveEndsTheConnection) {
  run_connected(
      [](Peer& peer, rdma_cm_id* id) {
        peer.expect(RDMA_CM_EVENT_DISCONNECTED, -ECONNRESET);
        EXPECT_EQ(next_async_event(id->verbs), IBV_EVENT_QP_FATAL);
        expect_cm_explained("no-receive", "iWARP has no RNR");
      },
      [](Peer& peer, rdma_cm_id* id) {
        receive(id->qp, {});
        Request{IBV_WR_SEND}.post(id->qp);
        // The reset may come first, as on a card.
        EXPECT_THAT(next_completion(id->send_cq).status, testing::AnyOf(IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR));
        peer.expect(RDMA_CM_EVENT_DISCONNECTED, -ECONNRESET);
        EXPECT_EQ(next_completion(id->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
      });
}

TEST_P(Iwarp, AReadNeedsRemoteWriteWhereItsDataGoes) {
  run_connected(
      [](Peer& peer, rdma_cm_id* id) {
        const Buffer source = memory_of(id);
        source.put(0, pattern(1, 64));
        peer.tell(source.remote());
        peer.expect(RDMA_CM_EVENT_DISCONNECTED, -ECONNRESET);
      },
      [](Peer& peer, rdma_cm_id* id) {
        const auto source = peer.hear<Remote>();
        for (const unsigned access : {kReadWrite, unsigned{IBV_ACCESS_LOCAL_WRITE}}) {
          const Buffer sink = memory_of(id, access);
          Request{IBV_WR_RDMA_READ, {sink.sge(0, 64)}, source}.post(id->qp);
          EXPECT_EQ(next_completion(id->send_cq).status, access == kReadWrite ? IBV_WC_SUCCESS : IBV_WC_LOC_ACCESS_ERR);
          EXPECT_EQ(sink.copy(0, 64), access == kReadWrite ? pattern(1, 64) : Bytes(64));
        }
        expect_cm_explained("key-right", "lacks IBV_ACCESS_REMOTE_WRITE, which on iWARP");
        peer.expect(RDMA_CM_EVENT_DISCONNECTED, -ECONNRESET);
      });
}

TEST_P(Iwarp, ThePassiveSideSendsOnlyAfterTheActive) {
  run_connected(
      [](Peer& peer, rdma_cm_id* id) {
        receive(id->qp, {});
        peer.meet();
        Request{IBV_WR_SEND}.post(id->qp);
        EXPECT_TRUE(eventually([] { return explanations().find("[iwarp-passive-first]") != std::string::npos; }));
        ibv_wc wc{};
        EXPECT_EQ(ibv_poll_cq(id->send_cq, 1, &wc), 0);
        peer.meet();
        EXPECT_EQ(next_completion(id->send_cq).status, IBV_WC_SUCCESS);
      },
      [](Peer& peer, rdma_cm_id* id) {
        receive(id->qp, {});
        peer.meet();
        peer.meet();
        Request{IBV_WR_SEND}.post(id->qp);
        EXPECT_EQ(next_completion(id->recv_cq).status, IBV_WC_SUCCESS);
      });
  setenv("UROCE_SET", "passive_may_send_first=true", 1);
  run_connected(
      [](Peer& peer, rdma_cm_id* id) {
        peer.meet();
        Request{IBV_WR_SEND}.post(id->qp);
      },
      [](Peer& peer, rdma_cm_id* id) {
        receive(id->qp, {});
        peer.meet();
        EXPECT_EQ(next_completion(id->recv_cq).status, IBV_WC_SUCCESS);
      });
}

TEST_P(Iwarp, APeersDeathResetsTheConnection) {
  run_connected(
      [](Peer& peer, rdma_cm_id* id) {
        receive(id->qp, {});
        peer.meet();
        peer.expect(RDMA_CM_EVENT_DISCONNECTED, -ECONNRESET);
        EXPECT_EQ(next_completion(id->recv_cq).status, IBV_WC_WR_FLUSH_ERR);
      },
      [](Peer& peer, rdma_cm_id* /*id*/) {
        peer.meet();
        kill(getpid(), SIGKILL);
      });
}

}  // namespace
}  // namespace uroce::test
