// Finds the SRQ that an XRC request names, which may be in another process than the receive QP.
#pragma once

#include "engine/peers.h"
#include "engine/responder.h"

namespace uroce::engine {

class XrcTarget : Immovable {
 public:
  // During an epoch of `at_qp`, which is in the QP's process.
  XrcTarget(Peers& peers, Initiator& at_qp, const QpView& qp, QueueNumber srq) {
    const Contact contact = peers.reach(srq.peer_id());
    if (contact.process == nullptr && contact.pending) return;
    Initiator* at_srq = contact.process == nullptr ? nullptr : &contact.process->initiator(at_qp.shard());
    if (at_srq != nullptr && at_srq != &at_qp && !epoch_.enter(*at_srq, QpId::kNone)) return;
    shm::XrcSrq found{};
    if (at_srq != nullptr) {
      at_srq->epoch().xrc_srq = srq.index();
      fence_if_weakly_ordered();
      const auto* entry = contact.process->header().xrc_srqs.find(contact.process->shared(), srq.index());
      if (entry != nullptr && entry->read(found) == shm::Reading::kGarbage) {
        refusal = refuse_request(at_qp.process(), qp, Syndrome::kOperationError, contact.process->garbled("an SRQ"));
        return;
      }
    }
    if (at_srq == nullptr || found.xrcd != qp.xrcd || found.number != srq ||
        !inbox.resolve(*contact.process, found.inbox)) {
      refusal =
          refuse_request(at_qp.process(), qp, Syndrome::kInvalidRequest,
                         reject(rule::kXrcSrq, "the domain of QP {:#x} has no SRQ {:#x}", qp.qpn().raw(), srq.raw()));
      return;
    }
    initiator = at_srq;
  }

  // If it is null, `refusal` is the answer.
  Initiator* initiator = nullptr;
  InboxView inbox{};
  Reply refusal{Syndrome::kBusy, {}};

 private:
  EpochGuard epoch_;
};

}  // namespace uroce::engine
