// What the EFA QPs of a process have in common: its peers' numbers, and the way from a packet to its QP.
#pragma once

#include <unordered_map>

#include "transport/roce/wire.h"
#include "transport/srd/wire_responder.h"

namespace uroce::srd {

class Requester;

class Service : Immovable {
 public:
  Service(engine::Engine& engine, roce::Wire& wire);

  engine::Engine& engine() { return engine_; }
  roce::Wire& wire() { return wire_; }
  AddressBook& addresses() { return addresses_; }

  // These need the lock of the QP's wire shard.
  void add(QpId qp, Requester& requester) { shards_[qpn_of(qp).wire_shard()].requesters[qp] = &requester; }
  void remove(QpId qp) { shards_[qpn_of(qp).wire_shard()].requesters.erase(qp); }

 private:
  struct OfShard {
    std::unordered_map<QpId, Requester*> requesters;
    std::optional<WireResponder> responder;
  };

  void on_packet(engine::Shard shard, const link::Arrival& arrival, const proto::Packet& packet,
                 const proto::NetworkHeader& header, Instant now);

  engine::Engine& engine_;
  roce::Wire& wire_;
  AddressBook addresses_;
  std::array<OfShard, kWireShards> shards_;
};

}  // namespace uroce::srd
