// Carries a UD message to one QP, or to each member of a multicast group.
#pragma once

#include <list>
#include <vector>

#include "engine/engine.h"
#include "engine/gather.h"
#include "engine/responder.h"
#include "engine/transport.h"
#include "transport/local/step.h"

namespace uroce::local {

class Datagrams {
 public:
  Datagrams(engine::Engine& engine, engine::QpContext& qp, engine::Initiator& own, engine::DatagramWire& wire)
      : engine_(engine), qp_(qp), own_(own), wire_(wire) {}

  // The caller ends the epoch once it has completed the request.
  Step attempt(engine::SendWqe& wqe, Psn& psn, engine::EpochGuard& epoch) noexcept;
  // A NIC reads a datagram within microseconds, and UCX reuses some buffers on the strength of that. Ours may wait
  // for first contact with a peer, so those that wait are read now.
  void read_ahead(engine::SendQueue& queue) noexcept;
  void abandon() {
    next_peer_id_ = 1;
    members_reached_ = 0;
    read_ahead_.clear();
  }

 private:
  Step send_to_one(const engine::SendWqe& wqe, engine::Contact contact, const engine::Pieces& pieces,
                   engine::EpochGuard& epoch);
  Step send_to_group(const engine::SendWqe& wqe, const engine::Pieces& pieces);
  Step send_to_members(engine::Process& process, const engine::SendWqe& wqe, const engine::Pieces& pieces);
  // During an epoch. With no port, the QP may be on any.
  Step deliver(engine::Initiator& initiator, QpId qp, std::optional<Endpoint> port, const engine::SendWqe& wqe,
               const engine::Pieces& pieces);
  bool has_patience_with(QpId qp);
  Step lost(Status cause) const;

  engine::Engine& engine_;
  engine::QpContext& qp_;
  engine::Initiator& own_;
  engine::DatagramWire& wire_;
  ProcessId last_process_ = ProcessId::kNone;
  engine::QpView last_qp_{};  // Of that process.
  size_t next_peer_id_ = 1;   // These two are of a multicast that was delayed part of the way through.
  size_t members_reached_ = 0;
  QpId awaited_ = QpId::kNone;  // Its receives are still in their ring.
  Instant awaited_until_{};
  std::list<std::vector<std::byte>> read_ahead_;  // The payloads at the front of the queue.
};

}  // namespace uroce::local
