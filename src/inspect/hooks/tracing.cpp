#include "inspect/hooks/tracing.h"

#include "base/checksum.h"
#include "diag/trace.h"
#include "engine/names.h"

namespace uroce::inspect {
namespace {

using Kind = diag::TraceEvent::Kind;

// Two devices, or two hosts, may have the same QP numbers. A datagram's receiver need not know its sender's GID.
uint64_t link_between(const engine::QpContext& qp, uint32_t from, uint32_t to, const proto::Gid& source) {
  Checksum link{uint64_t{from} << 32 | to};
  if (!engine::has_many_peers(qp.type) && !qp.route.by_lid) link.add_all(source.bytes);
  return link.wide();
}

}  // namespace

void trace_send(engine::QpContext& qp, const engine::SendWqe& entry) noexcept {
  if (!diag::is_tracing()) return;
  const bool meets_receive = entry.info().operation == engine::Operation::kSend || entry.info().immediate;
  const uint32_t to = engine::addressee_of(qp, entry).qpn.raw();
  diag::record({.kind = Kind::kSendPosted,
                .signalled = entry.has(IBV_SEND_SIGNALED),
                .meets_receive = meets_receive,
                .qp = qp.id,
                .wr_id = entry.wr_id,
                .length = entry.length,
                .ordinal = meets_receive && qp.type == IBV_QPT_RC ? ++qp.sends_traced : 0,
                .link = link_between(qp, qp.qpn.raw(), to, qp.route.header.source)},
               entry.info().name);
}

void trace_receive(QpId qp, const engine::ReceiveQueue* queue, const ibv_recv_wr& wr) noexcept {
  diag::record({.kind = Kind::kReceivePosted, .qp = qp, .wr_id = wr.wr_id, .receive_queue = address_of(queue)}, "RECV");
}

void trace_completion(engine::Engine& engine, uint8_t device, const ibv_wc& wc) noexcept {
  if (!diag::is_tracing()) return;
  diag::TraceEvent event{.kind = engine::is_receive(wc) ? Kind::kReceivePolled : Kind::kSendPolled,
                         .failed = wc.status != IBV_WC_SUCCESS,
                         .qp = qp_id(device, QueueNumber{wc.qp_num}),
                         .wr_id = wc.wr_id};
  engine::QpContext* qp = engine.qps().find(event.qp);
  if (event.kind == Kind::kReceivePolled && qp != nullptr) {
    const bool is_datagram = engine::has_many_peers(qp->type);
    event.receive_queue = address_of((wc.wc_flags & shm::ReceiveCqe::kTookNoReceive) != 0 ? nullptr : qp->receives);
    event.meets_receive = !event.failed;
    event.length = event.failed ? 0 : wc.byte_len - (qp->type == IBV_QPT_UD ? proto::kNetworkHeaderBytes : 0);
    event.ordinal = qp->type == IBV_QPT_RC ? ++qp->receives_traced : 0;
    event.link =
        link_between(*qp, is_datagram ? wc.src_qp : qp->attr.dest_qp_num, wc.qp_num, qp->route.header.destination);
  }
  diag::record(event, engine::name_of(wc.status));
}

void trace_state(const engine::QpContext& qp, ibv_qp_state state) noexcept {
  if (!diag::is_tracing()) return;
  std::string detail{engine::name_of(qp.type)};
  if (state == IBV_QPS_RTR && !engine::has_many_peers(qp.type))
    detail += fmt::format(", to QP {:#x} at {}", qp.attr.dest_qp_num, qp.route.header.destination.text());
  diag::mark(qp.id, fmt::format("state {}", engine::name_of(state)), detail);
}

void trace_emptied_queues(engine::QpContext& qp) noexcept {
  if (!diag::is_tracing()) return;
  qp.sends_traced = qp.receives_traced = 0;
  diag::record({.kind = Kind::kQueuesEmptied, .qp = qp.id}, "");
}

}  // namespace uroce::inspect
