// What an ordinary program sees of each kind of fault.
#include "cm/peer.h"
#include "support/trials.h"

namespace uroce::test {
namespace {

void with_fault(const char* fault, const SideBody& body, const char* devices = "1") {
  run_configured({{"UROCE_FAULT", fault}, {"UROCE_SEED", "1"}, {"UROCE_DEVICES", devices}}, {body});
}

// Only the first of the two processes has the fault.
void link_with_fault(const char* fault, const QpOptions& options, const LinkBody& faulty, const LinkBody& sound) {
  const auto process = [&](const char* own_fault, uint64_t seed, const LinkBody& body) {
    return [&options, own_fault, seed, &body](const Lines& lines) {
      setenv("UROCE_FAULT", own_fault, 1);
      Side side{lines};
      Link link = link_up(side, options, seed);
      body(link);
      lines.part();
    };
  };
  run_processes({process(fault, 1, faulty), process("", 2, sound)});
}

// The numbers of those that arrive, of five datagrams.
std::vector<uint32_t> datagrams_under(const Side& side, size_t expected) {
  ibv_qp* qp = connected_to_itself(side, {.type = IBV_QPT_UD});
  ibv_ah* ah = side.new_ah(side.address_of(qp).gid);
  const Buffer buffer = side.buffer(kPage);
  std::vector<Request> requests;
  for (uint32_t number = 1; number <= 5; ++number)
    requests.push_back(Request{IBV_WR_SEND_WITH_IMM}.immediate(number).flags(0).to(ah, qp->qp_num));
  for (int count = 0; count < 10; ++count) receive(qp, {buffer.sge(0, kGrhBytes)});
  MUST(post_chain(qp, requests).first);
  std::vector<uint32_t> numbers;
  while (numbers.size() < expected) numbers.push_back(side.expect_completion().imm_data);
  side.expect_no_completion();
  return numbers;
}

TEST(Faults, DatagramsShowWhatHappensToPackets) {
  const std::map<std::string, std::vector<uint32_t>> arrivals{{"drop:nth=2", {1, 3, 4, 5}},
                                                              {"corrupt:nth=3,count=2", {1, 2, 5}},
                                                              {"duplicate:nth=4", {1, 2, 3, 4, 4, 5}},
                                                              {"delay:nth=2,time=300ms", {1, 3, 4, 5, 2}},
                                                              {"reorder:nth=1,time=1min", {2, 1, 3, 4, 5}},
                                                              {"reorder:nth=5", {1, 2, 3, 4, 5}},
                                                              {"drop:qp=2", {1, 2, 3, 4, 5}},
                                                              {"drop:opcode=SEND,qp=1", {}}};
  for (const auto& arrival : arrivals) {
    with_fault(arrival.first.c_str(), [&](Side& side) {
      EXPECT_EQ(datagrams_under(side, arrival.second.size()), arrival.second) << arrival.first;
    });
  }
}

TEST(Faults, AReliableQpRepairsLossUntilItsRetriesRunOut) {
  link_with_fault(
      "drop:nth=3;drop:opcode=RDMA_READ", {},
      [](Link& link) {
        Request{IBV_WR_RDMA_WRITE, {link.local.sge(0, kLinkBytes)}, link.remote}.post(link.qp);
        link.expect_completion();
        expect_said("fault-injected", {"drop:nth=3: it hit packet 3 (RDMA_WRITE) of QP #1"});
        link.meet();
        Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.remote}.post(link.qp);
        link.expect_completion(IBV_WC_RETRY_EXC_ERR);
        expect_said("no-answer", {"8 tries", "it answered earlier"});
      },
      [](Link& link) {
        link.meet();
        EXPECT_TRUE(holds(link.local.bytes, pattern(1, kLinkBytes)));
      });
}

TEST(Faults, ATargetWithPacketFaultsStillSaysWhyItRefuses) {
  link_with_fault("drop:nth=1000", {}, passive, [](Link& link) {
    Request{IBV_WR_RDMA_READ, {link.local.sge(0, 8)}, link.remote + kLinkBytes}.post(link.qp);
    link.expect_completion(IBV_WC_REM_ACCESS_ERR);
    expect_said("key-range", {"8 bytes"});
  });
}

TEST(Faults, CallsFailInTheirOwnConventionAndDoNothing) {
  with_fault(
      "call:name=ibv_create_cq,nth=3;call:name=ibv_modify_qp,nth=2,errno=EPROTO;call:name=ibv_query_gid,nth=1,errno="
      "EIO;"
      "call:name=ibv_post_send,nth=1,errno=EAGAIN;call:name=ibv_poll_cq,nth=1,errno=EIO;call:name=ibv_dereg_mr,nth=1,"
      "errno=EBUSY;"
      "call:name=ibv_post_recv,nth=1;call:name=ibv_get_async_event,errno=EINTR;call:name=rdma_create_id,nth=1,errno="
      "EMFILE;"
      "call:name=rdma_create_event_channel,nth=1",
      [](Side& side) {
        side.new_cq();
        EXPECT_EQ(refusal(ibv_create_cq(side.context, 1, nullptr, nullptr, 0)), ENOMEM);
        expect_said("fault-injected", {"ibv_create_cq returned ENOMEM: call:name=ibv_create_cq,nth=3 hit call 3"});
        side.new_cq();
        ibv_gid gid{};
        EXPECT_EQ(failure(ibv_query_gid(side.context, 1, 1, &gid)), EIO);

        ibv_qp* qp = side.new_qp();
        EXPECT_EQ(try_rtr(side, qp, side.path_to(side.address_of(qp).gid)), EPROTO);
        EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
        side.connect(qp, side.address_of(qp));
        const Buffer buffer = side.buffer(64);
        EXPECT_EQ(ibv_dereg_mr(buffer.mr), EBUSY);
        EXPECT_EQ(try_receive(qp, {}), ENOMEM);
        Request write{IBV_WR_RDMA_WRITE, {buffer.sge(0, 8)}, buffer.remote()};
        EXPECT_EQ(post_chain(qp, {write, write}), std::pair(EAGAIN, size_t{0}));
        write.id(2).post(qp);
        ibv_wc wc{};
        EXPECT_EQ(ibv_poll_cq(side.cq, 1, &wc), -EIO);
        side.expect_completion(IBV_WC_SUCCESS, 2);
        side.expect_no_completion();
        ibv_async_event event{};
        EXPECT_EQ(failure(ibv_get_async_event(side.context, &event)), EINTR);

        EXPECT_EQ(refusal(rdma_create_event_channel()), ENOMEM);
        rdma_cm_id* id = nullptr;
        EXPECT_EQ(failure(rdma_create_id(nullptr, &id, nullptr, RDMA_PS_TCP)), EMFILE);
        EXPECT_EQ(id, nullptr);
        EXPECT_EQ(failure(rdma_create_id(nullptr, &id, nullptr, RDMA_PS_TCP)), 0);
      });
}

TEST(Faults, ACompletionErrorHasAllItsConsequences) {
  struct Case {
    const char* fault;
    ibv_wc_status status;
    std::optional<ibv_event_type> at_peer;
  };
  for (const Case& one :
       {Case{"completion:status=RETRY_EXC_ERR,nth=2", IBV_WC_RETRY_EXC_ERR, {}},
        Case{"completion:status=LOC_PROT_ERR,nth=2", IBV_WC_LOC_PROT_ERR, {}},
        Case{"completion:status=IBV_WC_REM_ACCESS_ERR,nth=2", IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR},
        Case{"completion:status=rem_inv_req_err,nth=2", IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR}}) {
    link_with_fault(
        one.fault, {},
        [&](Link& link) {
          receive(link.qp, {}, 4);
          for (size_t id = 1; id <= 3; ++id)
            Request{IBV_WR_RDMA_WRITE, {link.local.sge(8 * id, 8)}, link.remote + 8 * id}
                .id(id)
                .flags(id == 2 ? 0 : IBV_SEND_SIGNALED)
                .post(link.qp);
          link.expect_completion(IBV_WC_SUCCESS, 1);
          link.expect_completion(one.status, 2);
          link.expect_completion(IBV_WC_WR_FLUSH_ERR);
          link.expect_completion(IBV_WC_WR_FLUSH_ERR);
          EXPECT_EQ(state_of(link.qp), IBV_QPS_ERR);
          link.meet();
        },
        [&](Link& link) {
          link.meet();
          one.at_peer ? void(link.expect_event(*one.at_peer)) : link.expect_no_event();
          EXPECT_EQ(state_of(link.qp), one.at_peer ? IBV_QPS_ERR : IBV_QPS_RTS);
          Bytes expected = pattern(2, 64);
          std::copy_n(pattern(1, 16).begin() + 8, 8, expected.begin() + 8);
          EXPECT_EQ(link.local.copy(0, 64), expected);
        });
  }
}

TEST(Faults, AReceiveCanFailToo) {
  with_fault("completion:status=LOC_LEN_ERR,opcode=RECV,nth=2", [](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    for (uint64_t id = 1; id <= 4; ++id) receive(qp, {}, id);
    MUST(post_chain(qp, std::vector(3, Request{IBV_WR_SEND}.flags(0))).first);
    std::vector<ibv_wc_status> statuses;
    while (statuses.size() < 4) {
      if (const ibv_wc wc = side.completion(); wc.wr_id != 0) statuses.push_back(wc.status);
    }
    EXPECT_EQ(statuses, (std::vector{IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR}));
    EXPECT_EQ(state_of(qp), IBV_QPS_ERR);
  });
}

TEST(Faults, ForcedRnrIsSurvivedOrNotByTheRetryCount) {
  with_fault("rnr:time=200ms", [](Side& side) {
    for (const uint8_t retries : {7, 2}) {
      ibv_qp* qp = connected_to_itself(side, {.rnr_retries = retries});
      receive(qp, {});
      const auto start = std::chrono::steady_clock::now();
      Request{IBV_WR_SEND}.flags(0).post(qp);
      side.expect_completion(retries == 7 ? IBV_WC_SUCCESS : IBV_WC_RNR_RETRY_EXC_ERR);
      EXPECT_GE(std::chrono::steady_clock::now() - start, retries == 7 ? 200ms : 1ms);
    }
  });
}

TEST(Faults, ACqOverflowsAndAnSrqFails) {
  with_fault("cq-overflow:nth=2", [](Side& side) {
    ibv_qp* qp = connected_to_itself(side);
    ibv_qp* bystander = connected_to_itself(side, {.cq = side.new_cq()});
    Request{IBV_WR_RDMA_WRITE}.post(qp);
    side.expect_completion();
    Request{IBV_WR_RDMA_WRITE}.post(qp);
    EXPECT_EQ(side.expect_event(IBV_EVENT_CQ_ERR).element.cq, side.cq);
    EXPECT_EQ(side.expect_event(IBV_EVENT_QP_FATAL).element.qp, qp);
    side.expect_no_completion();
    EXPECT_EQ(state_of(bystander), IBV_QPS_RTS);
  });
  with_fault("srq-error:nth=1", [](Side& side) {
    ibv_srq* srq = side.new_srq(4);
    ibv_qp* qp = connected_to_itself(side, {.srq = srq});
    Request{IBV_WR_SEND}.post(qp);
    EXPECT_EQ(side.expect_event(IBV_EVENT_SRQ_ERR).element.srq, srq);
    side.expect_event(IBV_EVENT_QP_FATAL);
    side.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED);
    side.expect_completion(IBV_WC_WR_FLUSH_ERR);
  });
}

TEST(Faults, RequestsOutliveAPortsOutageOrNotByTheirRetryBudget) {
  with_fault(
      "port-down:nth=1,for=1s,device=uroce0",
      [](Side& side) {
        setenv("TEST_DEVICE", "uroce1", 1);
        const Side other{static_cast<const Lines&>(side)};
        ibv_qp* elsewhere = connected_to_itself(other);
        ibv_qp* hasty = connected_to_itself(side, {.timeout = 10, .retries = 1});
        ibv_qp* patient = connected_to_itself(side, {.timeout = 17});
        Request{IBV_WR_RDMA_WRITE}.id(1).post(hasty);
        EXPECT_EQ(side.expect_event(IBV_EVENT_PORT_ERR).element.port_num, 1);
        Request{IBV_WR_RDMA_WRITE}.id(2).post(patient);
        EXPECT_EQ(port_of(side).state, IBV_PORT_DOWN);
        side.expect_completion(IBV_WC_RETRY_EXC_ERR, 1);
        side.expect_explained(is_on_wire() ? "no-answer" : "port-down", "own port is down");
        Request{IBV_WR_RDMA_WRITE}.post(elsewhere);
        other.expect_completion();
        other.expect_no_event();
        side.expect_event(IBV_EVENT_PORT_ACTIVE);
        EXPECT_EQ(port_of(side).state, IBV_PORT_ACTIVE);
        side.expect_completion(IBV_WC_SUCCESS, 2);
      },
      "2");
}

TEST(Faults, APeerCannotReachAPortThatIsDown) {
  link_with_fault(
      "port-down:after=1ms", {.timeout = 10, .retries = 1},
      [](Link& link) {
        EXPECT_TRUE(eventually([&] { return port_of(link).state == IBV_PORT_DOWN; }));
        link.meet();
      },
      [](Link& link) {
        link.meet();
        Request{IBV_WR_RDMA_WRITE}.post(link.qp);
        link.expect_completion(IBV_WC_RETRY_EXC_ERR);
        EXPECT_EQ(port_of(link).state, IBV_PORT_ACTIVE);
      });
}

TEST(Faults, AFatalErrorFlushesRefusesAndStillLetsGo) {
  with_fault("device-fatal:nth=1", [](Side& side) {
    const Side second{static_cast<const Lines&>(side)};
    const Peer peer{static_cast<const Lines&>(side)};
    rdma_cm_id* id = peer.resolved(7000);
    ibv_qp* qp = connected_to_itself(side);
    receive(qp, {});
    Request{IBV_WR_SEND}.post(qp);
    side.expect_event(IBV_EVENT_DEVICE_FATAL);
    second.expect_event(IBV_EVENT_DEVICE_FATAL);
    peer.expect(RDMA_CM_EVENT_DEVICE_REMOVAL);
    side.expect_completion(IBV_WC_WR_FLUSH_ERR);
    side.expect_completion(IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(Request{IBV_WR_SEND}.try_post(qp), EIO);
    EXPECT_EQ(refusal(ibv_alloc_pd(side.context)), EIO);
    EXPECT_EQ(refusal(ibv_open_device(side.context->device)), EIO);
    expect_said("device-failed", {"uroce0"});
    for (const int result : {rdma_destroy_id(id), ibv_destroy_qp(qp), ibv_destroy_cq(side.cq), ibv_dealloc_pd(side.pd),
                             ibv_close_device(side.context)})
      EXPECT_EQ(result, 0);
  });
}

TEST(Faults, AConnectionIsRejectedOrTimesOutAndTheNextSucceeds) {
  setenv("UROCE_FAULT", "cm-reject:nth=1,reason=3;cm-timeout:nth=1", 1);
  run_peers({[](Peer& peer) {
               peer.listener();
               peer.accept_one();
             },
             [](Peer& peer) {
               const auto port = peer.hear<uint16_t>();
               for (const auto& [type, status] :
                    {std::pair{RDMA_CM_EVENT_REJECTED, 3}, {RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT}}) {
                 rdma_cm_id* id = peer.resolved(port);
                 add_qp(id);
                 MUST(rdma_connect(id, nullptr));
                 peer.expect(type, status);
                 EXPECT_EQ(rdma_disconnect(id), 0);
               }
               peer.connect_to(port);
             }});
  unsetenv("UROCE_FAULT");
}

}  // namespace
}  // namespace uroce::test
