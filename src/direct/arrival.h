// What decides whether a packet would reach a QP at all.
#pragma once

#include "diag/explain.h"
#include "nic/names.h"
#include "nic/responder.h"

namespace uroce::direct {

[[gnu::cold]] inline Status no_process(QueueNumber qpn) {
  return reject(rule::kPeerAbsent, "no running process has QP {:#x}", qpn.raw());
}

[[gnu::cold]] inline Status leads_nowhere(const nic::Route& route) {
  return reject(rule::kPeerAddress, "no port of this host has GID {}", route.header.destination.text());
}

// During a Visit. `type` is that of the QP that this sender can talk to.
inline Status check_arrival(const nic::Node& node, QueueNumber qpn, ibv_qp_type type, Endpoint port,
                            Pkey pkey) noexcept {
  const nic::QpContext& qp = node.segment().qps[qpn.index()];
  const ibv_qp_state state = qp.state.load(std::memory_order_acquire);
  if (qp.qpn != qpn) [[unlikely]]
    return reject(rule::kPeerAbsent, "there is no QP {:#x}", qpn.raw());
  if (!nic::can_receive(state)) [[unlikely]]
    return reject(rule::kPeerState, "QP {:#x} is in {}", qpn.raw(), nic::name_of(state));
  if (qp.type != type) [[unlikely]]
    return reject(rule::kPeerAbsent, "QP {:#x} is {}, not {}", qpn.raw(), nic::name_of(qp.type), nic::name_of(type));
  if (qp.route.from != port) [[unlikely]]
    return reject(rule::kPeerAddress, "QP {:#x} is on another port than the destination GID", qpn.raw());
  return qp.pkey.admits(pkey) ? Status{} : nic::check_pkey(node, qp, pkey);
}

}  // namespace uroce::direct
