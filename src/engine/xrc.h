// Finds the SRQ that an XRC request names, which may be in another process than the receive QP.
#pragma once

#include <optional>

#include "engine/nic.h"
#include "engine/responder.h"

namespace uroce::engine {

class XrcVisit : Immovable {
 public:
  // During a Visit to `qp_node`.
  XrcVisit(Nic& nic, Visitor visitor, Node& qp_node, QpContext& qp, QueueNumber srq) {
    const Contact contact = nic.peers().reach(srq.slot());
    if (contact.node == nullptr && contact.pending) return;
    if (contact.node != nullptr && contact.node != &qp_node && !visit_.emplace(*contact.node, visitor).admitted())
      return;
    if (contact.node == nullptr || contact.node->segment().srqs[srq.index()].xrcd != qp.xrcd) {
      refusal =
          refuse_request(qp_node, qp, Answer::kInvalidRequest,
                         reject(rule::kXrcSrq, "the domain of QP {:#x} has no SRQ {:#x}", qp.qpn.raw(), srq.raw()));
      return;
    }
    node = contact.node;
    inbox = &node->segment().srqs[srq.index()].inbox;
  }

  // If they are null, `refusal` is the answer.
  Node* node = nullptr;
  const Inbox* inbox = nullptr;
  Reply refusal{Answer::kOwnerBusy, {}};

 private:
  std::optional<Visit> visit_;
};

}  // namespace uroce::engine
