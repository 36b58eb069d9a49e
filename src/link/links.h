// All of a process's sockets on the wire. Packets go in by their route, and come out with their ICRC checked.
#pragma once

#include <list>

#include "engine/engine.h"
#include "link/capture.h"
#include "link/counters.h"
#include "link/interface.h"
#include "link/packet_faults.h"
#include "link/port_lease.h"
#include "link/raw_link.h"
#include "link/sink.h"
#include "link/udp_receiver.h"
#include "link/udp_sender.h"
#include "profile/settings.h"

namespace uroce::link {

class Links final : public link::PacketSink, Immovable {
 public:
  // Changes need the control lock and take `lock` themselves. Sending and receiving need `lock`.
  Links(engine::Engine& engine, Spinlock& lock, const WireSettings& settings, const Words& device_names,
        Counters& counters, const Capture* capture);

  void listen_at(const proto::Gid& address);
  void open_raw_link();
  // Takes the packets for this peer id's QPs too.
  void add_peer_id(PeerId peer_id);
  void join(const proto::Gid& group, const proto::Gid& source);
  void leave(const proto::Gid& group);
  unsigned interface_index() const { return interface_.index; }

  // Readable while any socket is.
  const Fd& readiness() const { return poller_; }

  std::byte* begin(const engine::Route& route, const proto::Packet& packet, size_t payload_bytes) noexcept override;
  void send(const engine::QpContext* sender) noexcept override;
  void flush() noexcept {
    if (!held_.empty()) [[unlikely]]
      send_held(Clock::now());
    sender_.flush();
  }

  size_t staged_bytes() const { return sender_.staged_bytes(); }
  // Of packets that a fault has delayed.
  void send_held(Instant due_by) noexcept;
  Instant all_sent_by() const {
    return held_.empty() ? Instant{} : held_.rbegin()->first + std::chrono::milliseconds{5};
  }
  void open_socket_for(const engine::Route& route, PeerId target);
  void close_sockets_for(PeerId target) noexcept { sender_.close_sockets_for(target); }
  void forget(const engine::QpContext& qp) { faults_.forget(qp.order); }

  // Counts a packet, and explains why if it is not sound.
  bool check(Arrival& arrival);
  // Returns the number of packets.
  size_t receive(const ArrivalHandler& handle);

 private:
  struct Inbox {
    Fd socket;
    proto::Gid address;
    std::optional<proto::Gid> group;  // As the program names it.
  };

  struct Held {
    engine::Route route;
    QueueNumber destination;
    std::vector<std::byte> bytes;
    bool corrupted;
    bool until_overtaken;
  };

  void transmit(const engine::Route& route, QueueNumber destination, std::span<std::byte> packet,
                bool corrupted) noexcept;
  [[gnu::cold, gnu::noinline]] void send_with_faults(const engine::QpContext* qp) noexcept;
  void transmit(const Held& held) noexcept;
  void add(Inbox inbox);
  void borrow(const proto::Gid& carrier, PeerId peer_id);
  void watch(const Fd& socket, const Inbox* inbox);
  void borrow_again();

  engine::Engine& engine_;
  Spinlock& lock_;
  const WireSettings& settings_;
  Counters& counters_;
  const Capture* capture_;
  Interface interface_;
  Fd poller_;
  std::optional<PortLease> lease_;
  std::list<Inbox> inboxes_;
  std::optional<RawLink> raw_;
  UdpSender sender_;
  UdpReceiver receiver_;

  PacketFaults faults_;
  std::multimap<Instant, Held> held_;

  const engine::Route* begun_route_ = nullptr;
  QueueNumber begun_for_{0};
  std::span<std::byte> begun_;
};

inline constexpr uint8_t kDefaultHopLimit = 64;

// Between the header that the program sees and the one that travels; see engine::carrier_of.
proto::NetworkHeader as_sent(proto::NetworkHeader header);
proto::NetworkHeader as_addressed(proto::NetworkHeader header);

// An IPv4 group is the last four bytes of its GID.
inline proto::Gid ip_group(const proto::Gid& group, const proto::Gid& source) {
  return source.is_ipv4() ? proto::Gid::from_ipv4(group.ipv4()) : group;
}

}  // namespace uroce::link
