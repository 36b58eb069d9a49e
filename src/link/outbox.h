// Where one wire shard's packets leave: each by its route, after any faults, and into the capture.
#pragma once

#include "link/capture.h"
#include "link/inboxes.h"
#include "link/interface.h"
#include "link/packet_faults.h"
#include "link/sink.h"
#include "link/udp_sender.h"
#include "link/user_sender.h"
#include "profile/settings.h"

namespace uroce::link {

// What the wire shards of a process have in common.
struct Port {
  const WireSettings& settings;
  const Words& device_names;
  Counters& counters;
  const Capture* capture;
  // Only on EFA. It is called under the shard's lock, with the header as the programs see it.
  std::function<void(engine::Shard, const Arrival&, const proto::Packet&, const proto::NetworkHeader&, Instant)>
      on_srd_packet{};
};

// Everything needs the shard's lock.
class Outbox final : public PacketSink, Immovable {
 public:
  // `thread` is the shard's. Frames leave through the inboxes' packet socket.
  Outbox(engine::Engine& engine, progress::EngineThread& thread, const Port& port, const Interface& interface,
         const Inboxes& inboxes);

  std::byte* begin(const engine::Route& route, const proto::Packet& packet, size_t payload_bytes) noexcept override;
  void send(const engine::QpContext* sender) noexcept override;
  bool has_room_towards(const engine::Route& route, QueueNumber destination) noexcept override;
  // Returns the number of packets since the last call.
  size_t flush() noexcept;

  bool finds_nobody_at(const engine::Route& route, QueueNumber destination) noexcept override {
    return route.leads_to_other_user() && !shm::dial_other_user(destination.peer_id(), route.user) &&
           errno == ECONNREFUSED;
  }
  size_t staged_bytes() const { return udp_.staged_bytes() + users_.staged_bytes(); }
  // Of packets that a fault has delayed.
  void send_held(Instant due_by) noexcept;
  Instant all_sent_by() const {
    return held_.empty() ? Instant{} : held_.rbegin()->first + std::chrono::milliseconds{5};
  }
  void open_socket_for(const engine::Route& route, QpBlock target);
  void close_sockets_for(QpBlock target) noexcept;
  void forget(const engine::QpContext& qp) { faults_.forget(qp.order); }

  const Fd& icmp_errors() const { return udp_.errors(); }
  std::optional<IcmpError> take_icmp_error() { return udp_.take_error(); }

 private:
  struct Held {
    engine::Route route;
    QueueNumber destination;
    std::vector<std::byte> bytes;
    bool corrupted;
    bool until_overtaken;
  };

  void reserve(const engine::Route& route, QueueNumber destination, size_t bytes) noexcept;
  void transmit(bool corrupted) noexcept;
  [[gnu::noinline]] void transmit_with_envelope(bool corrupted) noexcept;
  void transmit(const Held& held) noexcept;
  [[gnu::cold, gnu::noinline]] void send_with_faults(const engine::QpContext* qp) noexcept;

  engine::Engine& engine_;
  progress::EngineThread& thread_;
  const Port& port_;
  proto::Mac mac_;
  const Inboxes& inboxes_;
  UdpSender udp_;
  UserSender users_;
  size_t uncounted_ = 0;

  PacketFaults faults_;
  std::multimap<Instant, Held> held_;

  const engine::Route* begun_route_ = nullptr;
  QueueNumber begun_for_{0};
  std::span<std::byte> begun_;
  bool begun_has_icrc_ = true;
  proto::NetworkHeader last_header_{};
  proto::NetworkHeader last_as_sent_{};
};

// Linux's default for a route.
inline constexpr uint8_t kDefaultHopLimit = 64;

// Between the header that the program sees and the one that travels; see engine::carrier_of.
proto::NetworkHeader as_sent(proto::NetworkHeader header);
proto::NetworkHeader as_addressed(proto::NetworkHeader header);

// What a socket of this host can hold, in the kernel's count. Other hosts are taken to be alike.
size_t socket_capacity();

}  // namespace uroce::link
