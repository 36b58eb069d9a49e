// The general services QP. A message reaches a process of this host by letter, and others as a UD packet.
#pragma once

#include <functional>
#include <optional>

#include "net/cm_ports.h"
#include "net/mailroom.h"
#include "net/raw_link.h"
#include "net/wire.h"

namespace uroce::net {

// How the messages of one connection travel.
struct CmPath {
  nic::Route route;
  Slot peer;  // Where it is not on the wire.
};

// The process that a message is for. Slot::kNone if nobody listens, or if the message does not say.
Slot addressee_of(const wire::CmMessage& message, const CmPorts& ports);

// Everything needs the control lock.
class Qp1 : Immovable {
 public:
  // The path leads back to the sender.
  using Handler = std::function<void(const wire::CmMessage&, const CmPath&)>;

  Qp1(nic::Nic& nic, Wire& wire, const CmPorts& ports, Handler on_message);

  // Each refuses with an explanation.
  CmPath plan(nic::Route route, const wire::CmMessage& request);
  void listen_at(std::span<const wire::Gid> addresses);

  void send(const CmPath& path, const wire::CmMessage& message);
  // Has `message` sent if this process dies. An empty one revokes the last.
  void leave_will(const CmPath& path, wire::CommId key, const std::optional<wire::CmMessage>& message);

 private:
  Letter letter_for(const CmPath& path, Letter::Kind kind, const wire::CmMessage& message);
  void open_raw_link();
  void on_letter(Letter& letter);
  void on_packet(Arrival& arrival, bool on_wire, bool everyone_gets_it);

  nic::Nic& nic_;
  Wire& wire_;
  const CmPorts& ports_;
  Handler on_message_;
  Mailroom mailroom_;
  std::optional<RawLink> raw_;
  Psn next_psn_{0};
};

}  // namespace uroce::net
