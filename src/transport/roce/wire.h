// The transport by packets, as the verbs see it: to other hosts, and to other users of this one. Costs nothing until a
// QP needs it.
#pragma once

#include <bit>

#include "link/user_listener.h"
#include "transport/roce/wire_shard.h"

namespace uroce::roce {

// A bit for each wire shard.
using ShardSet = uint8_t;
constexpr ShardSet shard_set_of(QueueNumber qpn) { return 1U << qpn.wire_shard(); }
inline constexpr ShardSet kFirstShardOnly = 1;

class Wire final : public engine::DatagramWire, Immovable {
 public:
  Wire(engine::Engine& engine, const Settings& settings, link::Counters& counters);

  // Whether peers on this host get packets too.
  bool is_always_taken() const { return always_; }

  ShardSet running_shards() const { return running_.load(std::memory_order_acquire); }
  bool active() const { return running_shards() != 0; }
  // Of those that are running.
  template <class Callback>
  void for_each(ShardSet shards, Callback visit) {
    for (unsigned left = shards & running_shards(); left != 0; left &= left - 1)
      visit(*shards_[std::countr_zero(left)]);
  }
  template <class Callback>
  void for_each(Callback visit) {
    for_each(running_shards(), visit);
  }

  bool is_other_users(PeerId peer_id) noexcept override { return users_.known(peer_id) != OtherUser::kNone; }
  Choice choose(const engine::QpContext& qp, engine::SendWqe::Datagram& datagram,
                const engine::Process* local_target) noexcept override;
  void send(const engine::QpContext& qp, const engine::SendWqe& entry, Psn psn,
            mem::LocalBytes& data) noexcept override {
    shard_of(qp.qpn).send_datagram(qp, entry, psn, data);
  }
  // For a transport that has flow control of its own. It takes no wire shard's lock.
  Choice choose_unpaced(const engine::QpContext& qp, engine::SendWqe::Datagram& datagram,
                        const engine::Process* local_target) noexcept;
  // These must be running.
  WireShard& shard_of(QueueNumber own) { return *shards_[own.wire_shard()]; }
  WireShard& shard_at(engine::Shard shard) { return *shards_[engine::index_of(shard)]; }

  // For a poller on a crowded core. If these shards have requests under way, sleeps until then or the next packet.
  void await_answers(ShardSet shards, Instant until) noexcept;

  // At exit: how long a peer may still need an ACK repeated.
  Duration time_to_linger();
  // The same, for _exit: it may be in a signal handler or the child of a vfork.
  void send_last_acks() noexcept;

  // The rest needs the control lock.

  bool enabled() const { return always_ || reaches_other_hosts(); }
  bool reaches_other_hosts() const { return !settings().netdev.empty(); }
  const WireSettings& settings() const { return port_.settings; }
  const link::Counters& counters() const { return port_.counters; }

  // Before any shard runs.
  void hand_srd_packets_to(decltype(link::Port::on_srd_packet) handler) { port_.on_srd_packet = std::move(handler); }

  // For a new QP. Those that share a lock on this host share a wire shard, and the others are dealt out in turn.
  size_t wire_shard_for(uint8_t device, engine::Shard shard);
  // Decides whether the route is on the wire, and if so gets it ready for QP `own` or refuses.
  void plan(engine::Route& route, QueueNumber own, QueueNumber peer);
  // True if another user has that peer id, and can answer us. The route then leads there.
  bool plan_for_other_user(engine::Route& route, PeerId peer) noexcept;
  void listen_for_datagrams(QueueNumber own, std::span<const proto::Gid> addresses);
  void join(const proto::Gid& group, std::span<const proto::Gid> sources);
  void leave(const proto::Gid& group);

  // For QP1, whose packets come by way of the holder.
  std::function<void(const link::IcmpError&)> on_icmp_error;
  void listen_at(const proto::Gid& address) { running(0).inboxes().listen_at(address); }
  unsigned interface_index() { return running(0).interface_index(); }
  void send_packet(const engine::Route& route, const proto::Packet& packet, std::span<const std::byte> payload);
  bool check_arrival(link::Arrival& arrival) { return running(0).inboxes().check(arrival); }
  void record(const link::Arrival& arrival, PeerId sender);
  void count(diag::Counter counter) { port_.counters.add_shared(counter); }

  // A connected QP's place on the wire, from RTR until it is reset or destroyed.
  class Attachment final : public engine::Transport, Immovable {
   public:
    Attachment(Wire& wire, engine::QpContext& qp, engine::SendQueue* queue);
    ~Attachment();
    void run() noexcept override { shard_.run(*connection_); }
    void stop() noexcept override {}
    bool under_way() const override { return requester().under_way(); }
    Psn next_psn() const override { return requester().next_psn(); }
    void start_at(Psn psn) override { requester().start_at(psn); }

   private:
    roce::Requester& requester() const { return connection_->requester.value(); }
    WireShard& shard_;
    Connections::Connection* connection_;
  };

  void start_if_requested();
  void add_peer_id(PeerId peer_id);

 private:
  WireShard& running(size_t index);
  void prepare(WireShard& shard, const engine::Route& route);
  void take_icmp_errors(WireShard& shard);
  Choice choose_on_this_host(const engine::QpContext& qp, engine::SendWqe::Datagram& datagram,
                             const engine::Process* target) noexcept;
  void note_not_taken(const engine::Route& route) noexcept;

  engine::Engine& engine_;
  std::optional<link::Capture> capture_;
  link::Port port_;
  bool always_;
  Duration linger_;
  pid_t pid_ = getpid();
  size_t shards_to_use_ = std::min<size_t>(kWireShards, count_usable_cpus());
  std::array<std::vector<engine::Shard>, kMaxDevices> dealt_;  // By device, since two cards number their QPs alike.
  std::atomic<ShardSet> running_ = 0;
  std::atomic<ShardSet> requested_ = 0;
  std::atomic<bool> has_noted_not_taken_ = false;
  shm::RecentUsers users_;
  link::UserListener user_listener_;
  std::array<std::unique_ptr<WireShard>, kWireShards> shards_;
};

}  // namespace uroce::roce
