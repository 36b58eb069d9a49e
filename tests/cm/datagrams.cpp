// Looking up a UD service, and multicast.
#include "peer.h"

namespace uroce::test {
namespace {

constexpr size_t kMessageBytes = 100;

class Inbox {
 public:
  explicit Inbox(rdma_cm_id* id) : id_(id) {
    MUST(rdma_post_recv(id, nullptr, bytes_.data(), bytes_.size(),
                        MUST(rdma_reg_msgs(id, bytes_.data(), bytes_.size()))));
  }
  void expect(uint64_t seed) {
    ibv_wc wc{};
    ASSERT_TRUE(eventually([&] { return ibv_poll_cq(id_->recv_cq, 1, &wc) == 1; }));
    EXPECT_TRUE(holds(std::span{bytes_}.subspan(kGrhBytes), pattern(seed, kMessageBytes)));
  }

 private:
  rdma_cm_id* id_;
  Bytes bytes_ = Bytes(kGrhBytes + kMessageBytes);
};

void send_to(rdma_cm_id* id, rdma_ud_param where, uint64_t seed) {
  Bytes data = pattern(seed, kMessageBytes);
  EXPECT_EQ(where.qkey, unsigned{RDMA_UDP_QKEY});
  MUST(rdma_post_ud_send(id, nullptr, data.data(), data.size(), MUST(rdma_reg_msgs(id, data.data(), data.size())), 0,
                         MUST(ibv_create_ah(id->pd, &where.ah_attr)), where.qp_num));
  ibv_wc wc{};
  EXPECT_EQ(rdma_get_send_comp(id, &wc), 1);
}

TEST(Lookups, GiveTheServicesQpOrSayWhyNot) {
  run_peers({[](Peer& peer) {
               rdma_cm_id* listener = peer.listener(RDMA_PS_UDP);
               const CmEvent request = peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
               EXPECT_EQ(request.private_data, pattern(1, 180));
               add_qp(request.id);
               Inbox inbox{request.id};
               const Bytes answer = pattern(2, 136);
               rdma_conn_param param{answer.data(), 136};
               MUST(rdma_accept(request.id, &param));
               inbox.expect(3);
               MUST(rdma_reject(peer.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id, nullptr, 0));
               MUST(rdma_destroy_id(listener));
               peer.meet();
             },
             [](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               const Bytes data = pattern(1, 180);
               const auto ask = [&] {
                 rdma_cm_id* id = peer.resolved(port, RDMA_PS_UDP);
                 add_qp(id);
                 rdma_conn_param param{data.data(), 180};
                 MUST(rdma_connect(id, &param));
               };
               ask();
               const CmEvent found = peer.expect(RDMA_CM_EVENT_ESTABLISHED);
               EXPECT_EQ(found.private_data, pattern(2, 136));
               send_to(found.id, found.param.ud, 3);
               ask();
               peer.expect(RDMA_CM_EVENT_UNREACHABLE, 2);
               peer.meet();
               ask();
               peer.expect(RDMA_CM_EVENT_UNREACHABLE, 1);
             }});
}

TEST(Groups, ReachFullMembersUntilTheyLeave) {
  const auto member = [](Peer& peer, uint32_t how) {
    Address group{"239.1.2.3", 0};
    rdma_cm_id* id = peer.new_id(RDMA_PS_UDP);
    MUST(rdma_resolve_addr(id, nullptr, group.get(), 2000));
    peer.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
    add_qp(id);
    rdma_cm_join_mc_attr_ex attr{RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, how, group.get()};
    MUST(rdma_join_multicast_ex(id, &attr, &peer));
    CmEvent joined = peer.expect(RDMA_CM_EVENT_MULTICAST_JOIN);
    EXPECT_EQ(joined.param.ud.private_data, &peer);
    return joined;
  };
  run_peers({[&](Peer& peer) {
               rdma_cm_id* id = member(peer, RDMA_MC_JOIN_FLAG_FULLMEMBER).id;
               Inbox inbox{id};
               peer.meet();
               inbox.expect(7);
               MUST(rdma_leave_multicast(id, Address{"239.1.2.3", 0}.get()));
               EXPECT_EQ(failure(rdma_leave_multicast(id, Address{"239.1.2.3", 0}.get())), EADDRNOTAVAIL);
               expect_cm_explained("cm-not-joined", "239.1.2.3");
               EXPECT_EQ(ibv_destroy_qp(id->qp), 0);
             },
             [&](Peer& peer) {
               const CmEvent joined = member(peer, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
               const Inbox own{joined.id};
               peer.meet();
               send_to(joined.id, joined.param.ud, 7);
               std::this_thread::sleep_for(kQuietTime);
               ibv_wc wc{};
               EXPECT_EQ(ibv_poll_cq(joined.id->recv_cq, 1, &wc), 0);
             }});
}

}  // namespace
}  // namespace uroce::test
