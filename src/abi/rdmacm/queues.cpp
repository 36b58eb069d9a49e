// The QP, SRQ and CQs that librdmacm makes for an id, and the QP's changes of state.
#include "abi/rdmacm/boundary.h"

using namespace uroce;
using namespace uroce::rdmacm;

namespace {

int attributes_for(const char* call, rdma_cm_id* id, ibv_qp_attr& attr, int& mask) {
  return on_id(call, id, [&](const cm::Id& subject) { mask = subject.qp_attributes(attr); });
}

int take_to(ibv_qp_state state, const char* call, rdma_cm_id* id, ibv_qp* qp, const rdma_conn_param* depths) {
  ibv_qp_attr attr{.qp_state = state};
  int mask = 0;
  if (attributes_for(call, id, attr, mask) != 0) return -1;
  if (depths != nullptr) {
    attr.max_dest_rd_atomic = depths->responder_resources;
    attr.max_rd_atomic = depths->initiator_depth;
  }
  return checked_verb(ibv_modify_qp(qp, &attr, mask));
}

// A UD QP needs no peer, so it is ready at once.
int start_qp(const char* call, rdma_cm_id* id, ibv_qp* qp) {
  if (take_to(IBV_QPS_INIT, call, id, qp, nullptr) != 0) return -1;
  if (id->qp_type != IBV_QPT_UD) return 0;
  ibv_qp_attr attr{.qp_state = IBV_QPS_RTR};
  if (checked_verb(ibv_modify_qp(qp, &attr, IBV_QP_STATE)) != 0) return -1;
  attr.qp_state = IBV_QPS_RTS;
  return checked_verb(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

bool add_cq(rdma_cm_id* id, uint32_t entries, ibv_comp_channel*& channel, ibv_cq*& cq) {
  if (entries == 0 || cq != nullptr) return true;
  channel = ibv_create_comp_channel(id->verbs);
  if (channel != nullptr) cq = ibv_create_cq(id->verbs, static_cast<int>(entries), id, channel, 0);
  return cq != nullptr;
}

// An XRC SRQ goes on using the CQ after its QP is gone.
void remove_cqs(rdma_cm_id* id) {
  if (id->qp_type == IBV_QPT_XRC_RECV && id->srq != nullptr) return;
  const int error = errno;
  if (id->send_cq != nullptr && id->send_cq != id->recv_cq) ibv_destroy_cq(id->send_cq);
  if (id->recv_cq != nullptr) ibv_destroy_cq(id->recv_cq);
  if (id->send_cq_channel != nullptr && id->send_cq_channel != id->recv_cq_channel)
    ibv_destroy_comp_channel(id->send_cq_channel);
  if (id->recv_cq_channel != nullptr) ibv_destroy_comp_channel(id->recv_cq_channel);
  id->send_cq = id->recv_cq = nullptr;
  id->send_cq_channel = id->recv_cq_channel = nullptr;
  errno = error;
}

// Fills in the domains that the program left out.
void check_qp_request(cm::Id& id, ibv_qp_init_attr_ex& attr) {
  cm::DefaultDomains& domains = id.domains();
  if (id.qp != nullptr) refuse(rule::kCmState, "the id has a QP already");
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || attr.pd == nullptr) attr.pd = id.pd;
  attr.comp_mask |= IBV_QP_INIT_ATTR_PD;
  if (&abi::context_of(attr.pd).context != id.verbs)
    refuse(rule::kForeignObject, "the PD was not made on id->verbs, the context that librdmacm opened");
  const auto differs = [](const ibv_cq* ours, const ibv_cq* given) {
    return ours != nullptr && given != nullptr && ours != given;
  };
  if (differs(id.send_cq, attr.send_cq) || differs(id.recv_cq, attr.recv_cq))
    refuse(rule::kBadArgument, "the id has another CQ already");
  if (id.qp_type == IBV_QPT_XRC_RECV && ((attr.comp_mask & IBV_QP_INIT_ATTR_XRCD) == 0 || attr.xrcd == nullptr)) {
    attr.xrcd = domains.xrcd();
    attr.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
  }
}

int create_qp(const char* call, rdma_cm_id* id, ibv_qp_init_attr_ex& attr) {
  if (on_id(call, id, [&](cm::Id& subject) { check_qp_request(subject, attr); }) != 0) return -1;
  if (attr.srq == nullptr) attr.srq = id->srq;
  ibv_qp* qp = nullptr;
  if ((attr.recv_cq != nullptr || add_cq(id, attr.cap.max_recv_wr, id->recv_cq_channel, id->recv_cq)) &&
      (attr.send_cq != nullptr || add_cq(id, attr.cap.max_send_wr, id->send_cq_channel, id->send_cq))) {
    if (attr.send_cq == nullptr) attr.send_cq = id->send_cq;
    if (attr.recv_cq == nullptr) attr.recv_cq = id->recv_cq;
    qp = ibv_create_qp_ex(id->verbs, &attr);
  }
  if (qp != nullptr && start_qp(call, id, qp) == 0) {
    id->pd = attr.pd;
    id->qp = qp;
    return 0;
  }
  const int error = errno;
  if (qp != nullptr) ibv_destroy_qp(qp);
  remove_cqs(id);
  return checked_verb(error);
}

int create_srq(const char* call, rdma_cm_id* id, ibv_srq_init_attr_ex& attr) {
  const auto lacks = [&](uint32_t field, const void* value) {
    return (attr.comp_mask & field) == 0 || value == nullptr;
  };
  const auto fill_in = [&](cm::Id& subject) {
    cm::DefaultDomains& domains = subject.domains();
    if ((attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE) == 0)
      refuse(rule::kBadArgument, "comp_mask lacks IBV_SRQ_INIT_ATTR_TYPE");
    if (lacks(IBV_SRQ_INIT_ATTR_PD, attr.pd)) attr.pd = id->pd;
    if (attr.srq_type == IBV_SRQT_XRC && lacks(IBV_SRQ_INIT_ATTR_XRCD, attr.xrcd)) attr.xrcd = domains.xrcd();
  };
  if (on_id(call, id, fill_in) != 0) return -1;
  bool ready = true;
  if (attr.srq_type == IBV_SRQT_XRC && lacks(IBV_SRQ_INIT_ATTR_CQ, attr.cq)) {
    ready = add_cq(id, attr.attr.max_wr, id->recv_cq_channel, id->recv_cq);
    attr.cq = id->recv_cq;
  }
  attr.comp_mask |=
      IBV_SRQ_INIT_ATTR_PD | (attr.srq_type == IBV_SRQT_XRC ? IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ : 0);
  if (ibv_srq* srq = ready ? ibv_create_srq_ex(id->verbs, &attr) : nullptr) {
    id->srq = srq;
    return 0;
  }
  if (id->qp == nullptr) remove_cqs(id);
  return -1;
}

}  // namespace

// It passes through INIT again, because only now are the peer's rights known.
int rdmacm::ready_qp(const char* call, rdma_cm_id* id, const rdma_conn_param* depths) noexcept {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp* qp = nullptr;
    if (on_id(call, id, [&](const cm::Id& subject) { qp = subject.qp_to_ready(); }) != 0) return -1;
    if (qp != nullptr && take_to(state, call, id, qp, depths) != 0) return -1;
  }
  return 0;
}

int rdmacm::stop_qp(rdma_cm_id* id) noexcept {
  ibv_qp_attr attr{.qp_state = IBV_QPS_ERR};
  return id->qp == nullptr ? 0 : checked_verb(ibv_modify_qp(id->qp, &attr, IBV_QP_STATE));
}

int uroce_rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* qp_attr, int* qp_attr_mask) {
  return on_id("rdma_init_qp_attr", id, [&](const cm::Id& subject) {
    *qp_attr_mask = subject.is_iwarp() ? subject.iwarp_attributes(*qp_attr) : subject.qp_attributes(*qp_attr);
  });
}

int uroce_rdma_create_qp_ex(rdma_cm_id* id, ibv_qp_init_attr_ex* qp_init_attr) {
  return create_qp("rdma_create_qp_ex", id, *qp_init_attr);
}

int uroce_rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  constexpr size_t kCommonBytes = offsetof(ibv_qp_init_attr_ex, comp_mask);
  ibv_qp_init_attr_ex attr{.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
  std::memcpy(&attr, qp_init_attr, kCommonBytes);
  const int result = create_qp("rdma_create_qp", id, attr);
  if (result == 0) std::memcpy(qp_init_attr, &attr, kCommonBytes);
  return result;
}

void uroce_rdma_destroy_qp(rdma_cm_id* id) {
  if (id->qp != nullptr) ibv_destroy_qp(std::exchange(id->qp, nullptr));
  remove_cqs(id);
}

int uroce_rdma_create_srq_ex(rdma_cm_id* id, ibv_srq_init_attr_ex* attr) {
  return create_srq("rdma_create_srq_ex", id, *attr);
}

int uroce_rdma_create_srq(rdma_cm_id* id, ibv_pd* pd, ibv_srq_init_attr* attr) {
  ibv_srq_init_attr_ex extended{attr->srq_context, attr->attr, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
                                id->qp_type == IBV_QPT_XRC_RECV ? IBV_SRQT_XRC : IBV_SRQT_BASIC, pd};
  const int result = create_srq("rdma_create_srq", id, extended);
  attr->attr = extended.attr;
  return result;
}

void uroce_rdma_destroy_srq(rdma_cm_id* id) {
  if (id->srq != nullptr) ibv_destroy_srq(std::exchange(id->srq, nullptr));
  if (id->qp == nullptr) remove_cqs(id);
}
