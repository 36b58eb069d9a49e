// Finds the SRQ that an XRC request names, which may be in another process than the receive QP.
#pragma once

#include <optional>

#include "engine/engine.h"
#include "engine/responder.h"

namespace uroce::engine {

class XrcTarget : Immovable {
 public:
  // During an EpochGuard to `qp_process`.
  XrcTarget(Engine& engine, Initiator initiator, Process& qp_process, QpContext& qp, QueueNumber srq) {
    const Contact contact = engine.peers().reach(srq.peer_id());
    if (contact.process == nullptr && contact.pending) return;
    if (contact.process != nullptr && contact.process != &qp_process &&
        !visit_.emplace(*contact.process, initiator).admitted())
      return;
    if (contact.process == nullptr || contact.process->shared().srqs[srq.index()].xrcd != qp.xrcd) {
      refusal =
          refuse_request(qp_process, qp, Syndrome::kInvalidRequest,
                         reject(rule::kXrcSrq, "the domain of QP {:#x} has no SRQ {:#x}", qp.qpn.raw(), srq.raw()));
      return;
    }
    process = contact.process;
    inbox = &process->shared().srqs[srq.index()].inbox;
  }

  // If they are null, `refusal` is the answer.
  Process* process = nullptr;
  const Inbox* inbox = nullptr;
  Reply refusal{Syndrome::kOwnerBusy, {}};

 private:
  std::optional<EpochGuard> visit_;
};

}  // namespace uroce::engine
