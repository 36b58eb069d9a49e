// Why a request reaches no process.
#pragma once

#include "diag/explain.h"
#include "nic/names.h"
#include "nic/responder.h"

namespace uroce::direct {

[[gnu::cold]] inline Status no_process(QueueNumber qpn) {
  return reject(rule::kPeerAbsent, "no running process has QP {:#x}", qpn.raw());
}

[[gnu::cold]] inline Status leads_nowhere(const nic::Route& route) {
  if (route.by_lid)
    return reject(rule::kPeerAddress, "no port of this host has ah_attr.dlid, and a LID reaches no other");
  return reject(rule::kPeerAddress, "no port of this host has GID {}, and without --netdev nothing leaves the host",
                route.header.destination.text());
}

}  // namespace uroce::direct
