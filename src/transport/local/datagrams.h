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
  Datagrams(engine::Engine& engine, engine::QpContext& qp, engine::Initiator initiator, engine::DatagramWire& wire)
      : engine_(engine), qp_(qp), wire_(wire), initiator_(initiator) {}

  Step attempt(engine::SendWqe& entry, Psn& psn) noexcept;
  // A NIC reads a datagram within microseconds, and UCX reuses some buffers on the strength of that. Ours may wait
  // for first contact with a peer, so those that wait are read now.
  void read_ahead(engine::SendQueue& queue) noexcept;
  void abandon() {
    next_peer_id_ = 1;
    read_ahead_.clear();
  }

 private:
  Step send_to_one(const engine::SendWqe& entry, engine::Contact contact, const engine::Pieces& pieces);
  Step send_to_group(const engine::SendWqe& entry, const engine::Pieces& pieces);
  Status deliver(engine::Process& process, QueueNumber qpn, Endpoint port, const engine::SendWqe& entry,
                 const engine::Pieces& pieces);
  void note_loss(Status cause) const;

  engine::Engine& engine_;
  engine::QpContext& qp_;
  engine::DatagramWire& wire_;
  engine::Initiator initiator_;
  size_t next_peer_id_ = 1;                       // Of a multicast that was delayed part of the way through.
  std::list<std::vector<std::byte>> read_ahead_;  // The payloads at the front of the queue.
};

}  // namespace uroce::local
