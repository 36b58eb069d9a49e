// The InfiniBand connection protocol, for peers near and far. Messages and time go in; there is no socket or clock.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "base/clock.h"
#include "cm/qp1/qp1.h"
#include "proto/cm_message.h"

namespace uroce::cm {

enum class Notice : uint8_t {
  kReply,
  kEstablished,
  kRejected,
  kTimedOut,
  kNoRoute,
  kDisconnected,
  kUnansweredDisconnect,
  kTimeWaitOver
};

class Party {
 public:
  // `cause` is the message that brought it, or else the one that we sent last.
  virtual void notice(Notice notice, const proto::CmMessage& cause) = 0;

 protected:
  ~Party() = default;
};

// One end of a connection, or of a look-up of a UD service.
struct Exchange {
  enum class State : uint8_t {
    kRequestSent,
    kRequestReceived,
    kReplySent,
    kReplyReceived,
    kEstablished,
    kDisconnectSent,
    kDisconnectReceived,
    kTimeWait,
    kClosed,
  };
  State state;
  bool passive;
  proto::CommId id;
  proto::CommId peers_id;
  CmPath path;
  proto::CmMessage request;
  proto::CmMessage reply;
  proto::CmMessage last_sent;
  Party* party = nullptr;  // Null once it has let go.
  Instant deadline = kNever;
  uint8_t retries_left = 0;
  uint8_t pauses = 0;
  bool is_pausing = false;
  bool ends_in_order = false;                   // On iWARP, as by a FIN and not a reset. A DREQ's first byte says so.
  bool acknowledged = false;                    // By an MRA.
  std::optional<link::IcmpError> icmp_error{};  // That the last message drew.

  bool is_lookup() const { return request.kind == proto::CmKind::kSidrReq; }
  uint32_t peers_qpn() const { return passive ? request.qpn : (is_xrc() ? reply.xrc_qpn : reply.qpn); }
  bool is_xrc() const { return request.transport == proto::CmTransport::kExtended; }
};

class Protocol : Immovable {
 public:
  class Host {
   public:
    enum class Admission : uint8_t { kAdmitted, kNoListener, kWrongType, kBacklogFull };
    // Gives the exchange a party if it is admitted.
    virtual Admission admit(Exchange& exchange) = 0;
    // Before a request is sent again.
    virtual void look_for_listener(Exchange& /*exchange*/, bool /*is_last_try*/) {}
    virtual void send(const CmPath& path, const proto::CmMessage& message) = 0;
    virtual void send_at_death(const CmPath& path, proto::CommId key,
                               const std::optional<proto::CmMessage>& mad_at_death) = 0;
    virtual void on_unexpected(const proto::CmMessage& message) = 0;

   protected:
    ~Host() = default;
  };

  // With a `listener_wait` of 0, the first answer that nobody listens is final.
  Protocol(Host& host, PeerId peer_id, uint32_t first_id, Duration listener_wait)
      : host_(host), peer_id_(peer_id), last_id_(first_id), listener_wait_(listener_wait) {}

  // The caller fills in what describes its QP and path, and the private data.
  Exchange& request(Party& party, const CmPath& path, proto::CmMessage message, Instant now);
  // Each is false, with nothing done, in a state that does not allow it.
  bool reply(Exchange& exchange, proto::CmMessage message, Instant now);
  bool refuse(Exchange& exchange, proto::CmMessage message, Instant now);
  bool confirm(Exchange& exchange, Instant now);
  // A packet has reached the QP, so the confirmation was lost or is late.
  bool assume_confirmed(Exchange& exchange, Instant now);
  void disconnect(Exchange& exchange, Instant now);
  // Closes what is open. The exchange lives on for as long as the other side needs it.
  void release(Exchange& exchange, Instant now);

  void receive(const proto::CmMessage& message, const CmPath& path, Instant now);
  void on_icmp_error(const link::IcmpError& error, Instant now);
  void run_timers(Instant now);
  Instant next_deadline() const;
  size_t size() const { return exchanges_.size() + finished_.size(); }

 private:
  using State = Exchange::State;
  // A number of the other side's, which is unique only for its address and user.
  using PeerKey = std::tuple<std::array<uint8_t, 16>, OtherUser, uint32_t>;

  Exchange& create(bool passive, const CmPath& path, const proto::CmMessage& request);
  void erase(Exchange& exchange);
  void enter(Exchange& exchange, State state, Instant now);
  void set_deadline(Exchange& exchange, Instant deadline);
  void send(Exchange& exchange, const proto::CmMessage& message);
  void answer_for_nobody(const proto::CmMessage& message, const CmPath& path);
  bool claim_peers_qp(Exchange& exchange, Instant now);
  void on_request(const proto::CmMessage& message, const CmPath& path, Instant now);
  void on_repeated_request(Exchange& exchange);
  bool on_message(Exchange& exchange, const proto::CmMessage& message, Instant now);
  bool on_reply(Exchange& exchange, const proto::CmMessage& message, Instant now);
  bool on_rejection(Exchange& exchange, const proto::CmMessage& message, Instant now);
  bool on_disconnect_request(Exchange& exchange, const proto::CmMessage& message, Instant now);
  bool is_last_try(const Exchange& exchange) const;
  void give_up(Exchange& exchange, Notice notice, Instant now);
  void on_deadline(Exchange& exchange, Instant now);
  void move_on(Exchange& exchange, State state, Notice notice, const proto::CmMessage& cause, Instant now);

  Host& host_;
  PeerId peer_id_;
  uint32_t last_id_;
  Duration listener_wait_;
  std::unordered_map<proto::CommId, Exchange> exchanges_;
  std::map<PeerKey, Exchange*> by_peers_id_;  // Passive ones.
  std::map<PeerKey, Exchange*> by_peers_qp_;  // Open ones.
  std::set<std::pair<Instant, proto::CommId>> deadlines_;
  // All that is kept of a passive exchange in time-wait once its party has let go: a late REQ is no new request.
  std::set<PeerKey> finished_;
  std::multimap<Instant, PeerKey> finished_until_;
};

}  // namespace uroce::cm
