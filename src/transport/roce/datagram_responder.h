// Places the UD packets that reach one wire shard. Needs that shard's lock.
#pragma once

#include <deque>

#include "engine/engine.h"
#include "engine/loopback.h"
#include "engine/responder.h"
#include "link/arrival.h"
#include "link/counters.h"

namespace uroce::roce {

inline Endpoint port_at(const proto::Gid& address) {
  return engine::loopback_port_with(address).value_or(engine::kNetdevPort);
}

// `header` is as the programs see it.
inline engine::Route route_back(const link::Arrival& arrival, const proto::NetworkHeader& header) {
  return {.header = {.source = header.destination, .destination = header.source, .is_grh = header.is_grh},
          .from = port_at(header.destination),
          .vlan_tag = arrival.vlan_tag,
          .next_hop = arrival.source_mac,
          .user = arrival.user};
}

class DatagramResponder : Immovable {
 public:
  DatagramResponder(engine::Engine& engine, engine::Shard shard, link::Counters& counters)
      : engine_(engine), shard_(shard), counters_(counters) {}

  // `header` is as the programs see it.
  void on_packet(const link::Arrival& arrival, const proto::Packet& packet, const proto::NetworkHeader& header);
  // Whether another user has given a third one's QP as its source. That is counted and explained.
  bool is_from_impostor(const link::Arrival& arrival, const proto::Packet& packet);
  // Those that came for receives that were still in their ring. That QP is signalled, and its handler calls this.
  void place_waiting();

 private:
  struct Message {
    QpId qp;
    Pkey pkey;
    proto::NetworkHeader header;
    proto::NetworkHeaderBytes header_bytes;
    engine::Datagram datagram;
  };

  void deliver(QpId qp, const link::Arrival& arrival, const proto::Packet& packet, const proto::NetworkHeader& header);
  bool place(Message& message, std::span<const std::byte> payload, bool may_wait);

  engine::Engine& engine_;
  engine::Shard shard_;
  link::Counters& counters_;
  engine::QpView last_qp_{};
  shm::RecentUsers users_;
  std::deque<std::pair<Message, std::vector<std::byte>>> waiting_;
};

}  // namespace uroce::roce
