// A process's QPs on the wire: finding a packet's QP, and running their timers. Everything needs the wire's lock.
#pragma once

#include <map>
#include <unordered_map>

#include "link/links.h"
#include "transport/roce/requester.h"
#include "transport/roce/responder.h"

namespace uroce::roce {

class Connections : Immovable {
 public:
  struct Connection {
    Connection(engine::Engine& engine, engine::QpContext& context, link::Links& links)
        : qp(context), responder(engine, context, links) {}
    engine::QpContext& qp;
    PeerId peer = QueueNumber{qp.attr.dest_qp_num}.peer_id();
    roce::Responder responder;
    std::optional<roce::Requester> requester;
    Instant last_request_at{};
    Instant last_cnp_at{};

    bool touched = false;
    bool timed = false;
  };

  // A destroyed QP answers duplicates for as long as `linger`, so that a lost last ACK does not fail its peer.
  Connections(engine::Engine& engine, Duration linger, link::Links& links, link::Counters& counters,
              const link::Capture* capture);

  // `queue` is null for an XRC receive QP.
  Connection& open(engine::QpContext& qp, engine::SendQueue* queue);
  Connection* find(const engine::QpContext& qp);
  void close(const engine::QpContext& qp, Instant now);

  // Handles one batch from the sockets, and returns its size. ACKs wait for send_acks.
  size_t receive(Instant now);
  void run(Connection& connection, Instant now);
  void run_timers(Instant now);
  void send_acks();
  void collect_proxied_atomics();
  // Only while there is a capture.
  void record(const link::Arrival& arrival, PeerId sender);

  Instant next_deadline() const { return next_deadline_; }
  Instant last_request_at() const { return last_request_at_; }

 private:
  struct Tombstone {
    engine::Route route;
    proto::Packet ack;
    Instant until;
  };

  void dispatch(link::Arrival& arrival);
  PeerId sender_of(const proto::Packet& packet, QpId addressee) const;
  bool has_recorded(PeerId sender);
  void deliver_datagram(QpId qp, const link::Arrival& arrival, const proto::Packet& packet,
                        const proto::NetworkHeader& header);
  void deliver_to_group(const link::Arrival& arrival, const proto::Packet& packet, const proto::NetworkHeader& header);
  void deliver(Connection& connection, const proto::Packet& packet, const proto::NetworkHeader& header);
  void answer_for_the_dead(QpId qp, const proto::Packet& packet, const proto::NetworkHeader& header);

  engine::Engine& engine_;
  Duration linger_;
  link::Links& links_;
  link::Counters& counters_;
  const link::Capture* capture_;
  std::unordered_map<QpId, Connection> connections_;
  std::array<uint32_t, kPeerIdCount> connections_to_{};
  std::array<std::optional<bool>, kPeerIdCount> shares_capture_{};
  std::unordered_map<QpId, Tombstone> tombstones_;
  engine::QpView last_datagram_qp_{};
  std::vector<Connection*> touched_;
  std::vector<Connection*> owing_;
  std::vector<Connection*> timed_;
  Instant now_{};
  Instant next_deadline_ = kNever;
  Instant last_request_at_{};
};

}  // namespace uroce::roce
