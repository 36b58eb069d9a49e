// The connections that DCIs make to DCTs. There is no handshake: each packet names its connection, whose PSNs begin at
// 0.
#include "transport/roce/connections.h"

namespace uroce::roce {
namespace {

constexpr size_t kMostDcConnections = 1 << 16;

// A DCI counts its connections up from a random number.
constexpr bool is_earlier_connection(uint32_t number, uint32_t current) { return current - number - 1 < 1U << 16; }

}  // namespace

Connections::DcConnection::DcConnection(Connections& owner, const engine::QpContext& dct, const engine::Route& back,
                                        const proto::Packet& first)
    : qp(dct.id, dct.type, dct.shared) {
  qp.attr = dct.attr;
  qp.attr.dest_qp_num = first.source.raw();
  qp.route = back;
  qp.route.infiniband = dct.route.infiniband;
  qp.route.header.hop_limit = link::kDefaultHopLimit;
  qp.route.header.traffic_class = dct.attr.ah_attr.grh.traffic_class;
  qp.pkey = dct.pkey;
  qp.dc_connection = first.qkey;
  qp.failure = dct.failure;
  qp.order = dct.order;
  connection.emplace(owner.engine_, qp, owner.outbox_, owner.paths_.to(back, first.source));
}

void Connections::on_dc_request(QpId dct, const link::Arrival& arrival, const proto::Packet& packet,
                                const proto::NetworkHeader& header) {
  if (header.destination.is_multicast() || datagrams_.is_from_impostor(arrival, packet)) return;
  if (Connection* connection = connection_for(dct, arrival, packet, header))
    deliver(*connection, packet, arrival.is_congested);
}

Connections::Connection* Connections::connection_for(QpId dct, const link::Arrival& arrival,
                                                     const proto::Packet& packet, const proto::NetworkHeader& header) {
  engine::EpochGuard epoch;
  static_cast<void>(epoch.enter(engine_.self().initiator(shard_), dct));  // This touches no page that could move.
  const auto [outcome, cause] =
      engine::check_arrival(engine_.self(), last_dct_, dct, engine::kDct, port_at(header.destination), packet.pkey);
  const engine::QpContext* own = outcome == engine::Arrival::Kind::kArrives ? engine_.qps().find(dct) : nullptr;
  if (own == nullptr || engine::wire_shard_of(own->qpn) != shard_) {
    cause.broken == &rule::kPkeyMismatch
        ? warn(diag::Origin::nowhere(), cause, "a packet from {} was dropped", header.source.text())
        : counters_.add_shared(diag::Counter::kNoQp);
    return nullptr;
  }

  const DcPair pair{dct, packet.source.raw(), arrival.user, header.source.bytes};
  if (const auto known = dc_connections_.find(pair); known != dc_connections_.end()) {
    DcConnection& last = known->second;
    if (packet.qkey == last.qp.dc_connection) return &*last.connection;
    if (is_earlier_connection(packet.qkey, last.qp.dc_connection)) return nullptr;
    detach(*last.connection);
    dc_connections_.erase(known);
  }
  if (now_ >= sweep_dc_connections_at_) {
    close_dc_connections([&](const DcConnection& any) { return any.connection->last_request_at + kDcMemory < now_; });
    sweep_dc_connections_at_ = now_ + kDcMemory / 10;
  }
  if (dc_connections_.size() == kMostDcConnections) {
    warn(diag::Origin::nowhere(),
         reject(rule::kObjectLimit, "uroce's own ceiling is {} DCIs that have lately sent packets here",
                kMostDcConnections),
         "a packet from {} was dropped", header.source.text());
    return nullptr;
  }
  return &*dc_connections_.try_emplace(pair, *this, *own, route_back(arrival, header), packet).first->second.connection;
}

void Connections::close_dc_connections(const std::function<bool(const DcConnection&)>& is_chosen) {
  for (auto next = dc_connections_.begin(); next != dc_connections_.end();) {
    const auto entry = next++;
    if (!is_chosen(entry->second)) continue;
    detach(*entry->second.connection);
    dc_connections_.erase(entry);
  }
}

void Connections::close_connections_to(QpId dct) {
  close_dc_connections([dct](const DcConnection& any) { return any.qp.id == dct; });
}

}  // namespace uroce::roce
