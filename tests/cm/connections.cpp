// Connecting, rejecting and disconnecting.
#include <future>

#include "peer.h"

namespace uroce::test {
namespace {

rdma_conn_param carrying(const Bytes& data) { return {data.data(), static_cast<uint8_t>(data.size())}; }

Bytes padded_to(size_t size, Bytes data) {
  data.resize(size);
  return data;
}

void send_and_receive(rdma_cm_id* id, const Lines& lines, uint64_t ours, uint64_t theirs) {
  Bytes out = pattern(ours, 3000);
  Bytes in(out.size());
  MUST(rdma_post_recv(id, nullptr, in.data(), in.size(), MUST(rdma_reg_msgs(id, in.data(), in.size()))));
  lines.meet();
  MUST(rdma_post_send(id, nullptr, out.data(), out.size(), MUST(rdma_reg_msgs(id, out.data(), out.size())), 0));
  ibv_wc wc{};
  ASSERT_EQ(rdma_get_send_comp(id, &wc), 1);
  EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
  ASSERT_EQ(rdma_get_recv_comp(id, &wc), 1);
  EXPECT_TRUE(holds(in, pattern(theirs, in.size())));
}

TEST(Connections, CarryAddressesAndPrivateDataOfTheExactLengths) {
  run_peers({[](Peer& peer) {
               rdma_cm_id* listener = peer.listener();
               listener->context = &peer;
               const CmEvent request = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
               EXPECT_EQ(request.listen_id, listener);
               EXPECT_EQ(request.id->context, &peer);
               EXPECT_EQ(request.private_data, padded_to(56, pattern(1, 50)));
               EXPECT_EQ(text_of(rdma_get_local_addr(request.id)), server_address());
               EXPECT_EQ(rdma_get_dst_port(request.id), peer.hear<__be16>());
               add_qp(request.id);
               const Bytes answer = pattern(2, 196);
               rdma_conn_param param = carrying(answer);
               MUST(rdma_accept(request.id, &param));
               EXPECT_THAT(peer.expect(RDMA_CM_EVENT_ESTABLISHED).private_data, testing::IsEmpty());
               send_and_receive(request.id, peer, 3, 4);
             },
             [](Peer& peer) {
               rdma_cm_id* id = peer.resolved(peer.hear<uint16_t>());
               add_qp(id);
               const Bytes data = pattern(1, 57);
               rdma_conn_param param = carrying(data);
               EXPECT_EQ(failure(rdma_connect(id, &param)), EINVAL);
               expect_cm_explained("cm-private-data", "is 57, and a REQ carries 56");
               param.private_data_len = 50;
               MUST(rdma_connect(id, &param));
               peer.tell(rdma_get_src_port(id));
               EXPECT_EQ(peer.expect(RDMA_CM_EVENT_ESTABLISHED).private_data, pattern(2, 196));
               send_and_receive(id, peer, 4, 3);
             }});
}

auto settled(ibv_qp* qp) {
  const ibv_qp_attr attr = attributes_of(qp);
  return std::array<int, 6>{attr.max_dest_rd_atomic, attr.max_rd_atomic, attr.retry_cnt,
                            attr.rnr_retry,          attr.timeout,       attr.ah_attr.grh.traffic_class};
}

TEST(Connections, TheAcceptingSideSettlesTheDepthsAndEachSetsTheOthersRnrRetries) {
  run_peers(
      {[](Peer& peer) {
         peer.listener();
         const CmEvent request = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
         const rdma_conn_param& asked = request.param.conn;
         EXPECT_EQ(
             std::tuple(asked.responder_resources, asked.initiator_depth, asked.retry_count, asked.rnr_retry_count),
             std::tuple(9, 4, 5, 6));
         add_qp(request.id);
         rdma_conn_param param{.responder_resources = 3, .initiator_depth = RDMA_MAX_INIT_DEPTH, .rnr_retry_count = 2};
         MUST(rdma_accept(request.id, &param));
         peer.expect(RDMA_CM_EVENT_ESTABLISHED);
         EXPECT_EQ(settled(request.id->qp), (std::array{3, 4, 5, 6, 15, 32}));
       },
       [](Peer& peer) {
         rdma_cm_id* id = peer.new_id();
         for (auto [option, value] :
              {std::pair<int, uint8_t>{RDMA_OPTION_ID_TOS, 32}, {RDMA_OPTION_ID_ACK_TIMEOUT, 15}})
           MUST(rdma_set_option(id, RDMA_OPTION_ID, option, &value, 1));
         MUST(rdma_resolve_addr(id, nullptr, Address{server_address(), peer.hear<uint16_t>()}.get(), 2000));
         peer.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
         MUST(rdma_resolve_route(id, 2000));
         peer.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
         add_qp(id);
         rdma_conn_param param{
             .responder_resources = 200, .initiator_depth = 9, .retry_count = 5, .rnr_retry_count = 6};
         EXPECT_EQ(failure(rdma_connect(id, &param)), EINVAL);
         expect_cm_explained("cm-read-depth", "is 200, max_qp_rd_atom is 128");
         param.responder_resources = 4;
         MUST(rdma_connect(id, &param));
         peer.expect(RDMA_CM_EVENT_ESTABLISHED);
         EXPECT_EQ(settled(id->qp), (std::array{4, 3, 5, 2, 15, 32}));
         EXPECT_NE(attributes_of(id->qp).qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC, 0U);
       }});
}

TEST(Connections, NeedNoAtomicRightOnADeviceWithoutAtomics) {
  setenv("UROCE_SET", "atomics=false", 1);
  const auto expect_rights = [](rdma_cm_id* id) {
    ibv_device_attr limits{};
    MUST(ibv_query_device(id->verbs, &limits));
    if (limits.atomic_cap != IBV_ATOMIC_NONE) skip("the device has atomics");
    EXPECT_EQ(attributes_of(id->qp).qp_access_flags, unsigned{IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ});
  };
  run_peers({[&](Peer& peer) {
               peer.listener();
               expect_rights(peer.accept_one());
             },
             [&](Peer& peer) { expect_rights(peer.connect_to(peer.hear<uint16_t>())); }});
  unsetenv("UROCE_SET");
}

TEST(Connections, AreRejectedByNobodyByTheProgramAndByItsLeaving) {
  run_peers({[](Peer& peer) {
               rdma_cm_id* listener = peer.listener();
               rdma_cm_id* id = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
               const Bytes why = pattern(5, 149);
               EXPECT_EQ(failure(rdma_reject(id, why.data(), 149)), EINVAL);
               MUST(rdma_reject(id, why.data(), 100));
               EXPECT_EQ(failure(rdma_reject(id, nullptr, 0)), EINVAL);
               MUST(rdma_destroy_id(peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id));
               ASSERT_TRUE(is_readable(peer.channel->fd, kPatience));
               MUST(rdma_destroy_id(listener));
               peer.expect_quiet();
             },
             [](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               const auto rejection = [&](int status) {
                 rdma_cm_id* id = peer.resolved(port);
                 add_qp(id);
                 MUST(rdma_connect(id, nullptr));
                 CmEvent event = peer.expect(RDMA_CM_EVENT_REJECTED, status);
                 EXPECT_EQ(state_of(id->qp), IBV_QPS_ERR);
                 return event.private_data;
               };
               EXPECT_EQ(rejection(28), padded_to(148, pattern(5, 100)));
               expect_cm_explained("cm-rejected", "called rdma_reject");
               rejection(28);
               rejection(28);
               rejection(8);
               expect_cm_explained("cm-no-listener", std::to_string(port));
             }});
}

TEST(Connections, AClientThatGivesUpRejectsTheRequestThatItMade) {
  run_peers({[](Peer& peer) {
               peer.listener();
               rdma_cm_id* id = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
               add_qp(id);
               peer.meet();
               EXPECT_EQ(peer.expect(RDMA_CM_EVENT_REJECTED, 4).id, id);
               EXPECT_EQ(failure(rdma_accept(id, nullptr)), EINVAL);
             },
             [](Peer& peer) {
               rdma_cm_id* id = peer.resolved(peer.hear<uint16_t>());
               add_qp(id);
               MUST(rdma_connect(id, nullptr));
               peer.meet();
               rdma_destroy_qp(id);
               MUST(rdma_destroy_id(id));
             }});
}

TEST(Connections, ADisconnectIsAnsweredOnlyByTheOtherProgram) {
  run_peers({[](Peer& peer) {
               peer.listener();
               rdma_cm_id* id = peer.accept_one();
               peer.expect(RDMA_CM_EVENT_DISCONNECTED);
               EXPECT_EQ(state_of(id->qp), IBV_QPS_RTS);
               peer.meet();
               peer.meet();
               MUST(rdma_disconnect(id));
               EXPECT_EQ(state_of(id->qp), IBV_QPS_ERR);
               peer.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
             },
             [](Peer& peer) {
               rdma_cm_id* id = peer.connect_to(peer.hear<uint16_t>());
               MUST(rdma_disconnect(id));
               peer.meet();
               peer.expect_quiet();
               peer.meet();
               peer.expect(RDMA_CM_EVENT_DISCONNECTED);
               peer.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
               EXPECT_EQ(failure(rdma_disconnect(id)), 0);
               EXPECT_EQ(failure(rdma_disconnect(peer.new_id())), EINVAL);
             }});
}

TEST(Connections, ADisconnectNeverOvertakesTheLastAcknowledgement) {
  constexpr int kConnections = 30;
  constexpr int kMessages = 8;  // So that both ends count as polling, and read their own sockets.
  run_peers({[&](Peer& peer) {
               peer.listener();
               for (int round = 0; round < kConnections; ++round) {
                 rdma_cm_id* id = peer.accept_one();
                 for (int posted = 0; posted < kMessages; ++posted) receive(id->qp, {});
                 peer.meet();
                 for (int left = kMessages; left > 0; --left)
                   ASSERT_EQ(next_completion(id->recv_cq).status, IBV_WC_SUCCESS);
                 MUST(rdma_disconnect(id));
                 peer.expect(RDMA_CM_EVENT_DISCONNECTED);
               }
             },
             [&](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               for (int round = 0; round < kConnections; ++round) {
                 rdma_cm_id* id = peer.connect_to(port);
                 peer.meet();
                 for (int left = kMessages; left > 0; --left) {
                   Request{IBV_WR_SEND}.post(id->qp);
                   ASSERT_TRUE(left == 1 || next_completion(id->send_cq).status == IBV_WC_SUCCESS);
                 }
                 peer.expect(RDMA_CM_EVENT_DISCONNECTED);
                 MUST(rdma_disconnect(id));
                 EXPECT_EQ(next_completion(id->send_cq).status, IBV_WC_SUCCESS);
               }
             }});
}

TEST(Connections, CrossingDisconnectsGiveEachSideOneEvent) {
  const auto leave = [](Peer& peer, rdma_cm_id* id) {
    peer.meet();
    MUST(rdma_disconnect(id));
    peer.expect(RDMA_CM_EVENT_DISCONNECTED);
    peer.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  };
  run_peers({[&](Peer& peer) {
               peer.listener();
               leave(peer, peer.accept_one());
             },
             [&](Peer& peer) { leave(peer, peer.connect_to(peer.hear<uint16_t>())); }});
}

ibv_qp* own_qp(rdma_cm_id* id) {
  ibv_cq* cq = MUST(ibv_create_cq(id->verbs, 8, nullptr, nullptr, 0));
  ibv_qp_init_attr attr{nullptr, cq, cq, nullptr, {4, 4, 1, 1, 0}, IBV_QPT_RC, 1};
  return MUST(ibv_create_qp(id->pd, &attr));
}

void bring_up(rdma_cm_id* id, ibv_qp* qp) {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attr{.qp_state = state};
    int mask = 0;
    MUST(rdma_init_qp_attr(id, &attr, &mask));
    MUST(ibv_modify_qp(qp, &attr, mask));
  }
}

TEST(Connections, AProgramWithItsOwnQpEstablishesOrIsNotifiedOfTraffic) {
  run_peers({[](Peer& peer) {
               peer.listener();
               rdma_cm_id* id = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id;
               ibv_ece ece{};
               MUST(rdma_get_remote_ece(id, &ece));
               EXPECT_EQ(std::pair(ece.vendor_id, ece.options), std::pair(0x123456U, 77U));
               ibv_qp* qp = own_qp(id);
               bring_up(id, qp);
               rdma_conn_param param{.qp_num = qp->qp_num};
               MUST(rdma_accept(id, &param));
               peer.meet();
               peer.expect_quiet();
               MUST(rdma_notify(id, IBV_EVENT_COMM_EST));
               peer.expect(RDMA_CM_EVENT_ESTABLISHED);
               EXPECT_EQ(failure(rdma_notify(id, IBV_EVENT_COMM_EST)), EISCONN);
               peer.meet();
               peer.meet();
               peer.expect_quiet();
             },
             [](Peer& peer) {
               rdma_cm_id* id = peer.resolved(peer.hear<uint16_t>());
               ibv_qp* qp = own_qp(id);
               ibv_ece ece{0x123456, 77, 0};
               MUST(rdma_set_local_ece(id, &ece));
               EXPECT_EQ(failure(rdma_connect(id, nullptr)), EINVAL);
               rdma_conn_param param{.retry_count = 7, .qp_num = qp->qp_num};
               MUST(rdma_connect(id, &param));
               peer.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
               bring_up(id, qp);
               Request{IBV_WR_RDMA_WRITE}.post(qp);
               ibv_wc wc{};
               EXPECT_TRUE(eventually([&] { return ibv_poll_cq(qp->send_cq, 1, &wc) == 1; }));
               EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
               peer.meet();
               peer.meet();
               MUST(rdma_establish(id));
               peer.meet();
             }});
}

TEST(Connections, AQpThatIsConnectedAlreadyIsStale) {
  run_peers({[](Peer& peer) {
               peer.listener();
               peer.accept_one();
               peer.meet();
             },
             [](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               rdma_cm_id* first = peer.connect_to(port);
               const Peer second{static_cast<const Lines&>(peer)};
               rdma_conn_param param{.qp_num = first->qp->qp_num};
               peer.meet();
               MUST(rdma_connect(second.resolved(port), &param));
               second.expect(RDMA_CM_EVENT_REJECTED, 10);
               peer.expect(RDMA_CM_EVENT_DISCONNECTED);
             }});
}

TEST(Connections, EndpointsAreSynchronous) {
  const auto endpoint = [](int flags, rdma_cm_id*& id) {
    const rdma_addrinfo hints{.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    rdma_addrinfo* where = nullptr;
    MUST(rdma_getaddrinfo(server_address().c_str(), "7010", &hints, &where));
    ibv_qp_init_attr attr{.cap = {2, 2, 1, 1, 0}, .sq_sig_all = 1};
    MUST(rdma_create_ep(&id, where, nullptr, &attr));
    rdma_freeaddrinfo(where);
  };
  run_peers({[&](Peer& peer) {
               rdma_cm_id* listener = nullptr;
               rdma_cm_id* id = nullptr;
               endpoint(RAI_PASSIVE, listener);
               MUST(rdma_listen(listener, 0));
               peer.meet();
               MUST(rdma_get_request(listener, &id));
               MUST(rdma_accept(id, nullptr));
               send_and_receive(id, peer, 1, 2);
               rdma_destroy_ep(listener);
               peer.meet();
               MUST(rdma_disconnect(id));
               rdma_destroy_ep(id);
             },
             [&](Peer& peer) {
               rdma_cm_id* id = nullptr;
               endpoint(0, id);
               peer.meet();
               MUST(rdma_connect(id, nullptr));
               send_and_receive(id, peer, 2, 1);
               peer.meet();
               MUST(rdma_disconnect(id));
               EXPECT_EQ(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
               endpoint(0, id);
               EXPECT_EQ(failure(rdma_connect(id, nullptr)), ECONNREFUSED);
             }});
}

TEST(Connections, AProcessCanConnectToItself) {
  run_peers({[](Peer& peer) {
    rdma_cm_id* listener = peer.new_id();
    MUST(rdma_bind_addr(listener, Address{server_address(), 0}.get()));
    MUST(rdma_listen(listener, 1));
    auto client = std::async(std::launch::async, [&] {
      return Peer{static_cast<const Lines&>(peer)}.connect_to(ntohs(rdma_get_src_port(listener)));
    });
    rdma_cm_id* accepted = peer.accept_one();
    EXPECT_EQ(attributes_of(accepted->qp).dest_qp_num, client.get()->qp->qp_num);
  }});
}

}  // namespace
}  // namespace uroce::test
