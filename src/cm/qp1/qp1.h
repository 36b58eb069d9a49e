// The general services QP. A message reaches a process of this host as a local MAD, and others as a UD packet.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "cm/qp1/cm_ports.h"
#include "cm/qp1/mad_relay.h"
#include "link/raw_link.h"
#include "transport/roce/wire.h"

namespace uroce::cm {

// How the messages of one connection travel.
struct CmPath {
  engine::Route route;
  PeerId peer;  // Where it is not on the wire.

  // Whether the connection's data will travel in packets.
  bool leads_to_packets() const { return route.on_wire || route.leads_to_other_user(); }
};

// The process that a message is for. PeerId::kNone if nobody listens, or if the message does not say.
PeerId addressee_of(const proto::CmMessage& message, const CmPorts& ports);

// Everything needs the control lock.
class Qp1 : Immovable {
 public:
  // The path leads back to the sender.
  using Handler = std::function<void(const proto::CmMessage&, const CmPath&)>;

  Qp1(engine::Engine& engine, roce::Wire& wire, const CmPorts& ports, Handler on_message);

  // Each refuses with an explanation.
  CmPath plan(engine::Route route, const proto::CmMessage& request);
  void listen_at(std::span<const proto::Gid> addresses);

  // For a request that has found nobody on this host so far.
  void look_for_listener(CmPath& path, const proto::CmMessage& request, bool is_last_try);
  // Says why no other user's listener is taken, if there are any.
  std::string why_no_other_listener(const proto::CmMessage& request) const;

  void send(const CmPath& path, const proto::CmMessage& message);
  // Has `message` sent if this process dies. An empty one revokes the last.
  void send_at_death(const CmPath& path, proto::CommId key, const std::optional<proto::CmMessage>& message);

 private:
  LocalMad local_mad_for(const CmPath& path, LocalMad::Kind kind, const proto::CmMessage& message);
  void open_raw_link();
  void on_local_mad(LocalMad& local_mad, OtherUser sender);
  std::map<OtherUser, PeerId> other_listeners(const proto::CmMessage& request) const;
  void on_packet(link::Arrival& arrival, bool on_wire, bool everyone_gets_it);

  engine::Engine& engine_;
  roce::Wire& wire_;
  const CmPorts& ports_;
  Handler on_message_;
  MadRelay relay_;
  std::optional<link::RawLink> raw_;
  std::set<uint64_t> own_services_;  // That a process of our own user has been seen to offer.
  Psn next_psn_{0};
};

}  // namespace uroce::cm
