// Why a request reaches no process.
#pragma once

#include "diag/explain.h"
#include "diag/host_limits.h"
#include "engine/names.h"
#include "engine/peers.h"
#include "engine/qp_context.h"
#include "engine/route.h"

namespace uroce::local {

[[gnu::cold]] inline Status no_process(QueueNumber qpn, engine::Contact contact, bool reached_before = false) {
  if (contact.error != 0)
    return reject_for_host(contact.error, "the process that has the destination QP cannot be reached");
  return reject(rule::kPeerAbsent, "no running process has QP {:#x}; {}", qpn.raw(),
                reached_before ? "it answered earlier, so its process has exited\n  fix: keep the peer's process alive "
                                 "until this side's requests have completed"
                               : "its process has exited, or the number is wrong");
}

[[gnu::cold]] inline Status own_port_is_down() { return reject(rule::kPortDown, "this QP's own port is down"); }

[[gnu::cold]] inline Status leads_nowhere(const engine::Route& route) {
  if (route.by_lid)
    return reject(rule::kPeerAddress,
                  "no port of this host has ah_attr.dlid, and a LID reaches no other\n  fix: set ah_attr.dlid to the "
                  "lid that ibv_query_port gives the peer");
  return reject(rule::kPeerAddress,
                "no port of this host has GID {}, and without --netdev nothing leaves the host\n  fix: check the "
                "destination GID; to reach another host, add --netdev",
                route.header.destination.text());
}

[[gnu::cold]] inline Status leads_nowhere(const engine::QpContext& qp) {
  const proto::NetworkHeader& header = qp.route.header;
  if (qp.route.by_lid || !header.source.is_link_local()) return leads_nowhere(qp.route);
  return reject(rule::kPeerAddress,
                "nothing has {} on the link of source GID {} ({}), and a link-local address cannot be routed\n  fix: "
                "choose IPv4 RoCE v2 GIDs at both ends; to reach another host, add --netdev",
                header.destination.text(), qp.attr.ah_attr.grh.sgid_index, header.source.text());
}

}  // namespace uroce::local
