// Places the UD packets that reach one wire shard. Needs that shard's lock.
#pragma once

#include "engine/engine.h"
#include "engine/loopback.h"
#include "link/arrival.h"
#include "link/counters.h"

namespace uroce::roce {

inline Endpoint port_at(const proto::Gid& address) {
  return engine::loopback_port_with(address).value_or(engine::kNetdevPort);
}

class DatagramResponder : Immovable {
 public:
  DatagramResponder(engine::Engine& engine, engine::Shard shard, link::Counters& counters)
      : engine_(engine), shard_(shard), counters_(counters) {}

  // `header` is as the programs see it.
  void on_packet(const link::Arrival& arrival, const proto::Packet& packet, const proto::NetworkHeader& header);

 private:
  void deliver(QpId qp, const link::Arrival& arrival, const proto::Packet& packet, const proto::NetworkHeader& header);
  bool poses_as_another(const link::Arrival& arrival, const proto::Packet& packet);

  engine::Engine& engine_;
  engine::Shard shard_;
  link::Counters& counters_;
  engine::QpView last_qp_{};
  shm::RecentUsers users_;
};

}  // namespace uroce::roce
