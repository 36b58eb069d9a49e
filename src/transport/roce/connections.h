// The QPs of one wire shard: finding a packet's QP, their turns, and their timers. Everything needs the shard's lock.
#pragma once

#include <deque>
#include <unordered_map>

#include "link/outbox.h"
#include "transport/roce/datagram_responder.h"
#include "transport/roce/paths.h"
#include "transport/roce/requester.h"
#include "transport/roce/responder.h"

namespace uroce::roce {

// A DCT forgets a DCI that has been silent for this long. The DCI begins a new connection much sooner.
inline constexpr std::chrono::minutes kDcMemory{10};

class Connections : Immovable {
 public:
  struct Connection {
    Connection(engine::Engine& engine, engine::QpContext& context, link::Outbox& outbox, std::shared_ptr<Path> way)
        : qp(context), path(std::move(way)), responder(engine, context, outbox) {}
    Instant deadline() const { return std::min(responder.deadline(), requester ? requester->deadline() : kNever); }

    engine::QpContext& qp;
    QueueNumber peer{qp.attr.dest_qp_num};
    std::shared_ptr<Path> path;
    roce::Responder responder;
    std::optional<roce::Requester> requester;
    Instant last_request_at{};
    Instant last_cnp_at{};
    uint8_t quick_replies = 0;  // In a row.
    uint32_t requests_unacknowledged = 0;

    bool touched = false;
    bool owing = false;
    bool timed = false;
  };

  // A destroyed QP answers duplicates for as long as `linger`, so that a lost last ACK does not fail its peer.
  Connections(engine::Engine& engine, engine::Shard shard, Duration linger, const link::Port& port,
              link::Inboxes& inboxes, link::Outbox& outbox);

  // `queue` is null for an XRC receive QP.
  Connection& open(engine::QpContext& qp, engine::SendQueue* queue);
  void close(Connection& connection, Instant now);
  // Of a DCT that has stopped receiving.
  void close_connections_to(QpId dct);
  DatagramResponder& datagrams() { return datagrams_; }
  Paths& paths() { return paths_; }

  // Handles one batch from the sockets, and returns its size. ACKs wait for send_acks.
  size_t receive(Instant now);
  void run(Connection& connection, Instant now);
  void run_timers(Instant now);
  bool awaits_answers() const {
    return std::ranges::any_of(timed_, [](const Connection* connection) { return connection->deadline() != kNever; });
  }
  bool owes_acks() const { return !owing_.empty(); }
  void send_acks();
  // The same, but where the program is likely to reply at once, the ACK waits a little to go with the reply. That
  // spares a sleeping peer one wake-up of two.
  void send_urgent_acks(Instant now);
  static void note_post(Connection& connection, Instant now);
  void collect_proxied_atomics();
  // Only while there is a capture.
  void record(const link::Arrival& arrival, PeerId sender);

  // UD requests wait in their own shards, which have to be told of an echo.
  void note_waiting_datagram() { datagrams_wait_ = true; }
  bool may_datagrams_go_on() { return std::exchange(has_had_echo_, false) && std::exchange(datagrams_wait_, false); }

  Instant next_deadline() const { return std::min(next_deadline_, acks_due_at_); }
  Instant last_request_at() const { return last_request_at_; }

 private:
  struct Tombstone {
    engine::Route route;
    proto::Packet ack;
    Instant until;
  };

  // A DCT's side of its connection with one DCI. It stays until the DCI's next, so as to refuse duplicates.
  struct DcConnection {
    DcConnection(Connections& owner, const engine::QpContext& dct, const engine::Route& back,
                 const proto::Packet& first);
    engine::QpContext qp;
    std::optional<Connection> connection;
  };
  using DcPair = std::tuple<QpId, uint32_t, OtherUser, std::array<uint8_t, 16>>;  // The DCT, and where its DCI is.

  // dc_connections.cpp
  void on_dc_request(QpId dct, const link::Arrival& arrival, const proto::Packet& packet,
                     const proto::NetworkHeader& header);
  Connection* connection_for(QpId dct, const link::Arrival& arrival, const proto::Packet& packet,
                             const proto::NetworkHeader& header);
  void close_dc_connections(const std::function<bool(const DcConnection&)>& is_chosen);

  void detach(Connection& connection);
  void dispatch(link::Arrival& arrival);
  PeerId sender_of(const proto::Packet& packet, QpId addressee) const;
  bool has_recorded(PeerId sender);
  bool is_from_its_peer(const engine::QpContext& qp, const link::Arrival& arrival, const proto::NetworkHeader& header);
  void deliver(Connection& connection, const proto::Packet& packet, bool is_congested);
  void on_srd(const link::Arrival& arrival, const proto::Packet& packet, const proto::NetworkHeader& header);
  void on_pacing(const link::Arrival& arrival, const proto::Packet& packet, const proto::NetworkHeader& header);
  void answer_for_the_dead(QpId qp, const link::Arrival& arrival, const proto::Packet& packet,
                           const proto::NetworkHeader& header);
  void run_alone(Connection& connection, Instant now);
  void give_turns(const Path& path, Instant now);

  engine::Engine& engine_;
  engine::Shard shard_;
  Duration linger_;
  link::Inboxes& inboxes_;
  link::Outbox& outbox_;
  link::Counters& counters_;
  const link::Capture* capture_;
  decltype(link::Port::on_srd_packet) on_srd_packet_;
  Paths paths_;
  DatagramResponder datagrams_;
  std::unordered_map<QpId, Connection> connections_;
  std::map<DcPair, DcConnection> dc_connections_;
  Instant sweep_dc_connections_at_{};
  engine::QpView last_dct_{};
  std::unordered_map<QpBlock, uint32_t> connections_to_;
  std::array<std::optional<bool>, kPeerIdCount> shares_capture_{};
  std::unordered_map<QpId, Tombstone> tombstones_;
  std::deque<std::pair<Instant, QpId>> tombstones_until_;
  std::vector<Connection*> touched_;
  std::vector<Connection*> owing_;
  std::vector<Connection*> timed_;
  std::vector<Connection*> due_;
  bool datagrams_wait_ = false;
  bool has_had_echo_ = false;
  Instant now_{};
  Instant next_deadline_ = kNever;
  Instant acks_due_at_ = kNever;
  Instant last_request_at_{};
};

}  // namespace uroce::roce
