// The transport between hosts, as the verbs see it. Costs nothing until a QP needs it.
#pragma once

#include "transport/roce/connections.h"
#include "transport/roce/watch.h"

namespace uroce::roce {

class Wire final : public engine::DatagramWire, Immovable {
 public:
  Wire(engine::Engine& engine, const Settings& settings, link::Counters& counters);

  // Whether peers on this host get packets too.
  bool is_always_taken() const { return always_; }

  // From ibv_poll_cq and ibv_req_notify_cq.
  bool active() const { return active_.load(std::memory_order_acquire); }
  void drive() noexcept;
  void note_poll(bool found) noexcept { watch_.note_poll(found); }
  void take_over() noexcept;

  Choice choose(const engine::SendWqe::Datagram& datagram, const engine::Process* local_target) noexcept override;
  void send(const engine::QpContext& qp, const engine::SendWqe& entry, Psn psn,
            mem::LocalBytes& data) noexcept override;

  // From the engine thread.
  void on_alarm();
  void on_peer_change();

  // The rest needs the control lock.

  bool enabled() const { return always_ || reaches_other_hosts(); }
  bool reaches_other_hosts() const { return !settings_.netdev.empty(); }
  const WireSettings& settings() const { return settings_; }
  const link::Counters& counters() const { return counters_; }

  // Decides whether the route is on the wire, and if so gets it ready or refuses. `peer` is the other QP's process.
  void plan(engine::Route& route, PeerId peer);
  void listen_at(const proto::Gid& address) { running().links.listen_at(address); }
  void listen_for_datagrams(std::span<const proto::Gid> addresses);
  void join(const proto::Gid& group, std::span<const proto::Gid> sources);
  void leave(const proto::Gid& group);

  // For QP1, whose packets come by way of the holder. As on a cable, they overtake no ACK of the sender's.
  unsigned interface_index() { return running().links.interface_index(); }
  void send_packet(const engine::Route& route, const proto::Packet& packet, std::span<const std::byte> payload);
  void catch_up();  // Before a disconnect, which would flush what an ACK still unread completes.
  bool check_arrival(link::Arrival& arrival);
  void record(const link::Arrival& arrival, PeerId sender);
  void count(diag::Counter counter);

  // A connected QP's place on the wire, from RTR until it is reset or destroyed.
  class Attachment final : public engine::Transport, Immovable {
   public:
    Attachment(Wire& wire, engine::QpContext& qp, engine::SendQueue* queue);
    ~Attachment();
    void run() noexcept override;
    void stop() noexcept override {}
    bool under_way() const override { return requester().under_way(); }
    Psn next_psn() const override { return requester().next_psn(); }
    void start_at(Psn psn) override { requester().start_at(psn); }

   private:
    bool may_gather() const;
    roce::Requester& requester() const { return connection_->requester.value(); }
    Wire& wire_;
    Connections::Connection* connection_;
  };

  void start_if_requested();
  void add_peer_id(PeerId peer_id);
  // Needs no control lock. At exit: how long a peer may still need an ACK repeated.
  Duration time_to_linger();
  // The same, for _exit: it may be in a signal handler or the child of a vfork.
  void send_last_acks() noexcept;

 private:
  struct Running {
    Running(Wire& wire, const link::Capture* capture);
    link::Links links;
    Connections connections;
  };

  Running& running();
  void on_readable();
  bool serve();
  void finish_turn();
  void keep_timers();

  engine::Engine& engine_;
  const WireSettings& settings_;
  bool always_;
  Duration linger_;
  Spinlock& lock_;
  pid_t pid_ = getpid();
  const Words& device_names_;
  link::Counters& counters_;
  std::optional<link::Capture> capture_;
  Watch watch_;
  std::atomic<bool> active_ = false;
  std::atomic<bool> start_requested_ = false;
  std::unique_ptr<Running> running_;
};

}  // namespace uroce::roce
