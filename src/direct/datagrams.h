// Carries a UD message to one QP, or to each member of a multicast group.
#pragma once

#include <list>
#include <vector>

#include "direct/step.h"
#include "nic/gather.h"
#include "nic/nic.h"
#include "nic/responder.h"
#include "nic/transport.h"

namespace uroce::direct {

class Datagrams {
 public:
  Datagrams(nic::Nic& nic, nic::QpContext& qp, nic::Visitor visitor, nic::DatagramWire& wire)
      : nic_(nic), qp_(qp), wire_(wire), visitor_(visitor) {}

  Step attempt(nic::SendEntry& entry, Psn& psn) noexcept;
  // A NIC reads a datagram within microseconds, and UCX reuses some buffers on the strength of that. Ours may wait
  // for first contact with a peer, so those that wait are read now.
  void read_ahead(nic::SendQueue& queue) noexcept;
  void abandon() {
    next_slot_ = 1;
    read_ahead_.clear();
  }

 private:
  Step send_to_one(const nic::SendEntry& entry, nic::Contact contact, const nic::Pieces& pieces);
  Step send_to_group(const nic::SendEntry& entry, const nic::Pieces& pieces);
  Status deliver(nic::Node& node, QueueNumber qpn, Endpoint port, const nic::SendEntry& entry,
                 const nic::Pieces& pieces);
  void note_loss(Status cause) const;

  nic::Nic& nic_;
  nic::QpContext& qp_;
  nic::DatagramWire& wire_;
  nic::Visitor visitor_;
  size_t next_slot_ = 1;                          // Of a multicast that was delayed part of the way through.
  std::list<std::vector<std::byte>> read_ahead_;  // The payloads at the front of the queue.
};

}  // namespace uroce::direct
