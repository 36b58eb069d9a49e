// A process's QPs on the wire: finding a packet's QP, and running their timers. Everything needs the wire's lock.
#pragma once

#include <map>
#include <unordered_map>

#include "net/links.h"
#include "roce/requester.h"
#include "roce/responder.h"

namespace uroce::net {

class Connections : Immovable {
 public:
  struct Connection {
    Connection(nic::Nic& nic, nic::QpContext& context, nic::Visitor visitor, Links& links)
        : qp(context), responder(nic, context, visitor, links) {}
    nic::QpContext& qp;
    Slot peer = QueueNumber{qp.attr.dest_qp_num}.slot();
    roce::Responder responder;
    std::optional<roce::Requester> requester;
    Instant last_request_at{};
    Instant last_cnp_at{};

    bool touched = false;
    bool timed = false;
  };

  // A destroyed QP answers duplicates for this long, so that a lost last ACK does not fail its peer.
  static constexpr std::chrono::milliseconds kLinger{150};

  Connections(nic::Nic& nic, nic::Visitor visitor, Links& links, Counters& counters, const Capture* capture);

  // `queue` is null for an XRC receive QP.
  Connection& open(nic::QpContext& qp, nic::SendQueue* queue);
  Connection* find(const nic::QpContext& qp);
  void close(const nic::QpContext& qp, Instant now);

  // Handles one batch from the sockets, and returns its size. ACKs wait for send_acks.
  size_t receive(Instant now);
  void run(Connection& connection, Instant now);
  void run_timers(Instant now);
  void send_acks();
  void attend_to_errands();
  // Only while there is a capture.
  void record(const Arrival& arrival, Slot sender);

  Instant next_deadline() const { return next_deadline_; }
  Instant last_request_at() const { return last_request_at_; }

 private:
  struct Tombstone {
    nic::Route route;
    wire::Packet ack;
    Instant until;
  };

  void dispatch(Arrival& arrival);
  Slot sender_of(const wire::Packet& packet) const;
  bool has_recorded(Slot sender);
  void deliver_datagram(QueueNumber qpn, const Arrival& arrival, const wire::Packet& packet,
                        const wire::NetworkHeader& header);
  void deliver_to_group(const Arrival& arrival, const wire::Packet& packet, const wire::NetworkHeader& header);
  void deliver(Connection& connection, const wire::Packet& packet, const wire::NetworkHeader& header);
  void answer_for_the_dead(const wire::Packet& packet, const wire::NetworkHeader& header);

  nic::Nic& nic_;
  nic::Visitor visitor_;
  Links& links_;
  Counters& counters_;
  const Capture* capture_;
  std::unordered_map<uint16_t, Connection> connections_;
  std::array<uint32_t, kSlotCount> connections_to_{};
  std::array<std::optional<bool>, kSlotCount> shares_capture_{};
  std::unordered_map<uint32_t, Tombstone> tombstones_;
  std::vector<Connection*> touched_;
  std::vector<Connection*> owing_;
  std::vector<Connection*> timed_;
  Instant now_{};
  Instant next_deadline_ = kNever;
  Instant last_request_at_{};
};

}  // namespace uroce::net
