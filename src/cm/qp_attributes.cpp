// The attributes that take an id's QP through its states.
#include "cm/id.h"
#include "verbs/attributes.h"
#include "verbs/process.h"

namespace uroce::cm {

int Id::qp_attributes(ibv_qp_attr& attr) const {
  const ibv_qp_state target = attr.qp_state;
  attr = {.qp_state = target, .port_num = place().port};
  if (is_datagram() || (exchange_ == nullptr && target == IBV_QPS_INIT)) {
    attr.qkey = is_datagram() ? RDMA_UDP_QKEY : 0;
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (is_datagram() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  }
  Exchange& link = exchange();
  if (link.state > Exchange::State::kEstablished) refuse(rule::kCmState, "the connection was rejected, or has ended");
  if (link.state == Exchange::State::kRequestSent && target != IBV_QPS_INIT)
    refuse(rule::kCmState, "the other side has not answered yet");

  // The passive side's REP has the last word on the depths. Until it is sent, the REQ's wishes stand.
  const proto::CmMessage& request = link.request;
  const proto::CmMessage& theirs = link.passive ? request : link.reply;
  const bool answered = link.state != Exchange::State::kRequestSent && link.state != Exchange::State::kRequestReceived;
  const proto::CmMessage& settled = answered ? link.reply : request;
  const bool from_us = link.passive == answered;
  const uint8_t inbound = from_us ? settled.responder_resources : settled.initiator_depth;
  const uint8_t outbound = from_us ? settled.initiator_depth : settled.responder_resources;

  if (target == IBV_QPS_INIT) {
    const bool atomics = verbs::describe_device(*place().device).orig_attr.atomic_cap != IBV_ATOMIC_NONE;
    attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (inbound != 0) attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ | (atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  }
  if (target == IBV_QPS_RTR) {
    attr.ah_attr = address_vector();
    attr.path_mtu = static_cast<ibv_mtu>(path_.mtu);
    attr.dest_qp_num = link.peers_qpn();
    attr.rq_psn = first_psn_.raw();
    attr.max_dest_rd_atomic = inbound;
    const bool responds = qp_type == IBV_QPT_RC || qp_type == IBV_QPT_XRC_RECV;
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           (responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
  }
  if (target != IBV_QPS_RTS)
    refuse(rule::kBadArgument, "qp_state is {}; INIT, RTR and RTS have attributes", static_cast<int>(target));
  const proto::CmMessage& ours = link.passive ? link.reply : request;
  const QueueNumber qpn{qp != nullptr ? qp->qp_num : ours.qpn};
  if (engine::QpContext* context = verbs::runtime().engine().qps().find(qp_id(place().device->index(), qpn)))
    context->cm_origin = {link.passive, ours.rnr_retry_count};
  attr.sq_psn = theirs.psn;
  attr.timeout = ack_timeout_.value_or(path_.packet_life_time + 1);
  attr.retry_cnt = request.retry_count;
  if (is_iwarp()) {  // TCP tries for long, whatever the program asked for.
    attr.timeout = 20;
    attr.retry_cnt = 7;
  }
  attr.rnr_retry = theirs.rnr_retry_count;
  attr.max_rd_atomic = outbound;
  const bool requests = qp_type == IBV_QPT_RC || qp_type == IBV_QPT_XRC_SEND;
  return IBV_QP_STATE | IBV_QP_SQ_PSN | (qp_type == IBV_QPT_UC ? 0 : IBV_QP_TIMEOUT) |
         (requests ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
}

}  // namespace uroce::cm
