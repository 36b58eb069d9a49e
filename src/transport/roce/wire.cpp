#include "transport/roce/wire.h"

#include <poll.h>
#include <sys/prctl.h>

#include "engine/loopback.h"
#include "proto/cm_message.h"

namespace uroce::roce {
namespace {

// After setuid, the kernel lets no other process at this one's memory.
bool is_out_of_reach() {
  if (prctl(PR_GET_DUMPABLE) == 1 || geteuid() == 0) return false;
  warn(reject(rule::kPeerRefused,
              "it is not dumpable, as after setuid; prctl(PR_SET_DUMPABLE, 1) before opening the device makes it so"),
       "this process takes the slower way through UDP, even on one host");
  return true;
}

}  // namespace

Wire::Wire(engine::Engine& engine, const Settings& settings, link::Counters& counters)
    : engine_(engine),
      port_{settings.wire, settings.device_names, counters, nullptr},
      always_(settings.wire.always || is_out_of_reach()),
      linger_(std::chrono::milliseconds{settings.profile.linger_ms}),
      user_listener_(engine, [this](size_t shard, std::shared_ptr<const Fd> socket, OtherUser user) {
        running(shard).inboxes().add_user(std::move(socket), user);
      }) {
  if (!settings.wire.capture.empty()) port_.capture = &capture_.emplace(settings.wire.capture, engine.self().peer_id());
}

WireShard& Wire::running(size_t index) {
  std::unique_ptr<WireShard>& shard = shards_.at(index);
  if (!shard) shard = std::make_unique<WireShard>(engine_, static_cast<engine::Shard>(index), port_, linger_);
  if ((running_ & 1U << index) == 0) {
    engine_.progress().watch(shard->outbox().icmp_errors(), [this, &started = *shard] { take_icmp_errors(started); });
    running_ |= 1U << index;
  }
  return *shard;
}

void Wire::take_icmp_errors(WireShard& shard) {
  std::optional<link::IcmpError> error;
  {
    const std::lock_guard lock{shard.lock()};
    error = shard.outbox().take_icmp_error();
    if (!error) return;
    error->destination = engine::carried_by(error->destination);
    shard.connections().paths().on_icmp_error(*error, Clock::now());
  }
  // A peer's port is closed before it starts and after it ends, which is no news until a request gives up.
  if (error->kind != link::IcmpError::Kind::kPortClosed) {
    warn(diag::Origin::nowhere(), reject(rule::kWireRoute, "{}", error->text()), "a packet to {} was not delivered",
         error->destination.text());
  }
  if (on_icmp_error) on_icmp_error(*error);
}

size_t Wire::wire_shard_for(uint8_t device, engine::Shard shard) {
  std::vector<engine::Shard>& dealt = dealt_.at(device);
  const size_t turn = std::ranges::find(dealt, shard) - dealt.begin();
  if (turn == dealt.size()) dealt.push_back(shard);
  return turn % shards_to_use_;
}

[[gnu::noinline]] bool Wire::plan_for_other_user(engine::Route& route, PeerId peer) noexcept {
  const OtherUser user = users_.look_up(peer);
  if (user == OtherUser::kNone) return false;
  if (!engine_.has_host_name()) {
    warn(reject(rule::kPeerRefused, "this host had no peer id left that no other user has, when this process began"),
         "a process of user {} is out of reach", uid_of(user));
    return false;
  }
  route.user = user;
  return true;
}

[[gnu::noinline]] void Wire::note_not_taken(const engine::Route& route) noexcept {
  if (!settings().always || has_noted_not_taken_.exchange(true)) return;
  const char* const kind =
      route.header.destination.is_multicast() ? "multicast" : (route.header.is_grh ? "RoCE v1" : "a VLAN");
  diag::note(reject(rule::kWireNotTaken, "{} within one host always goes through shared memory", kind),
             "--transport wire, --pcap and faults of packets miss some of this traffic");
}

void Wire::plan(engine::Route& route, QueueNumber own, QueueNumber peer) {
  const proto::NetworkHeader& header = route.header;
  if (route.is_local()) {
    const engine::Contact contact = engine_.peers().reach(peer.peer_id());
    const bool is_wanted = always_ || (contact.process != nullptr && contact.process->identity().wants_wire);
    users_.forget(peer.peer_id());
    const bool may_be_other_users = own != proto::kQp1 && contact.process == nullptr && !contact.pending;
    // Frames that we make ourselves would leave the host and never come back.
    route.on_wire =
        (may_be_other_users && plan_for_other_user(route, peer.peer_id())) || (is_wanted && !route.needs_raw_frames());
    if (!route.on_wire) note_not_taken(route);
  } else {
    route.on_wire = reaches_other_hosts() && route.from == engine::kNetdevPort;
  }
  if (!route.on_wire) return;
  WireShard& shard = running(own.wire_shard());
  if (!route.is_local() && !route.needs_raw_frames() && !header.destination.is_multicast())
    link::check_route(header.source, header.destination, shard.interface_index());
  prepare(shard, route);
  if (route.needs_raw_frames()) {
    route.next_hop = link::find_neighbour(header, shard.interface_index());
  } else if (!route.leads_to_other_user() && own != proto::kQp1) {
    const std::lock_guard lock{shard.lock()};
    shard.outbox().open_socket_for(route, peer.block());
  }
}

void Wire::prepare(WireShard& shard, const engine::Route& route) {
  if (route.leads_to_other_user()) return;  // It calls us.
  route.needs_raw_frames() ? shard.inboxes().open_raw_link(settings().vlan != 0)
                           : shard.inboxes().listen_at(route.header.source);
}

void Wire::listen_for_datagrams(QueueNumber own, std::span<const proto::Gid> addresses) {
  link::Inboxes& inboxes = running(own.wire_shard()).inboxes();
  for (const proto::Gid& address : addresses) inboxes.listen_at(address);
  try {
    if (!reaches_other_hosts()) return;
    inboxes.open_raw_link(settings().vlan != 0);
    running(0).inboxes().open_raw_link(settings().vlan != 0);  // For multicast.
  } catch (const Refusal&) {
    // Most programs never use a GID that needs it, and one that does is told when it makes an address handle.
  }
}

void Wire::join(const proto::Gid& group, std::span<const proto::Gid> sources) {
  if (!reaches_other_hosts()) return;
  for (const proto::Gid& source : sources) running(0).inboxes().join(group, source);
}

void Wire::leave(const proto::Gid& group) {
  for_each(kFirstShardOnly, [&](WireShard& shard) { shard.inboxes().leave(group); });
}

Wire::Choice Wire::choose(const engine::QpContext& qp, engine::SendWqe::Datagram& datagram,
                          const engine::Process* local_target) noexcept {
  const Choice choice = choose_unpaced(qp, datagram, local_target);
  return choice == Choice::kWire && !shard_of(qp.qpn).has_room_for(qp, datagram) ? Choice::kNotYet : choice;
}

Wire::Choice Wire::choose_unpaced(const engine::QpContext& qp, engine::SendWqe::Datagram& datagram,
                                  const engine::Process* local_target) noexcept {
  const engine::Route& route = datagram.route;
  if (route.header.destination.is_multicast()) [[unlikely]]
    note_not_taken(route);
  const Choice choice = route.is_local() ? choose_on_this_host(qp, datagram, local_target)
                                         : (route.on_wire ? Choice::kWire : Choice::kSharedMemory);
  if (choice != Choice::kWire) return choice;
  const ShardSet own = shard_set_of(qp.qpn);
  if ((running_shards() & own) != 0) return Choice::kWire;
  if ((requested_.fetch_or(own) & own) == 0) engine_.progress().wake_by(Clock::now());
  return Choice::kNotYet;
}

// Either end may ask for the wire. The engine threads then have to open their sockets first: ours too, for echoes.
Wire::Choice Wire::choose_on_this_host(const engine::QpContext& qp, engine::SendWqe::Datagram& datagram,
                                       const engine::Process* target) noexcept {
  datagram.route.user = OtherUser::kNone;
  if (target == nullptr)
    return plan_for_other_user(datagram.route, datagram.qpn.peer_id()) ? Choice::kWire : Choice::kSharedMemory;
  if (!always_ && !target->identity().wants_wire) [[likely]]
    return Choice::kSharedMemory;
  if (datagram.route.needs_raw_frames()) {
    note_not_taken(datagram.route);
    return Choice::kSharedMemory;
  }
  engine::QpView view{};
  const QpId id = qp_id(datagram.route.to.device, datagram.qpn);
  if (view.read(*target, id) != shm::Reading::kSound || !engine::has_many_peers(view.type) ||
      !engine::can_receive(view.shared->state))
    return Choice::kSharedMemory;  // Which explains the loss.
  const auto listens = [](const engine::Process& process, engine::SharedQp& shared, QpId its_id) {
    if (shared.on_wire == 0 && shared.wire_requested.exchange(1) == 0) process.signal(its_id);
    return shared.on_wire != 0;
  };
  const bool we_listen = listens(engine_.self(), qp.shared, qp.id);
  return listens(*target, *view.shared, id) && we_listen ? Choice::kWire : Choice::kNotYet;
}

void Wire::send_packet(const engine::Route& route, const proto::Packet& packet, std::span<const std::byte> payload) {
  WireShard& shard = running(0);
  if (route.needs_raw_frames()) prepare(shard, route);
  const std::lock_guard lock{shard.lock()};
  std::ranges::copy(payload, shard.outbox().begin(route, packet, payload.size()));
  shard.outbox().send(nullptr);
  shard.outbox().flush();
}

void Wire::record(const link::Arrival& arrival, PeerId sender) {
  if (!capture_) return;
  WireShard& shard = running(0);
  const std::lock_guard lock{shard.lock()};
  shard.connections().record(arrival, sender);
}

Wire::Attachment::Attachment(Wire& wire, engine::QpContext& qp, engine::SendQueue* queue)
    : shard_(wire.running(qp.qpn.wire_shard())) {
  wire.prepare(shard_, qp.route);  // Another process may have planned the route of an XRC receive QP.
  const std::lock_guard lock{shard_.lock()};
  connection_ = &shard_.connections().open(qp, queue);
}

Wire::Attachment::~Attachment() {
  const std::lock_guard lock{shard_.lock()};
  shard_.connections().close(*connection_, Clock::now());
  shard_.finish_turn();
}

void Wire::start_if_requested() {
  for (unsigned left = requested_ & ~running_shards(); left != 0; left &= left - 1) {
    running(std::countr_zero(left));
    engine_.progress().wake_by(Clock::now());  // For the datagrams that wait.
  }
}

void Wire::add_peer_id(PeerId peer_id) {
  for_each([&](WireShard& shard) { shard.inboxes().add_peer_id(peer_id); });
  user_listener_.add_peer_id(peer_id);
}

void Wire::await_answers(ShardSet shards, Instant until) noexcept {
  std::array<pollfd, kWireShards> sockets{};
  size_t count = 0;
  for_each(shards, [&](WireShard& shard) {
    if (shard.prepare_to_doze(until)) sockets[count++] = {shard.inboxes().readiness().get(), POLLIN, 0};
  });
  timespec moment{0, std::max(until - Clock::now(), Duration{}).count()};
  if (count != 0) syscall(SYS_ppoll, sockets.data(), count, &moment, nullptr, 0);
}

void Wire::send_last_acks() noexcept {
  constexpr std::chrono::milliseconds kPatienceAtExit{150};
  if (!active() || getpid() != pid_) return;
  for_each([at_latest = Clock::now() + kPatienceAtExit](WireShard& shard) { shard.send_last_acks(at_latest); });
}

Duration Wire::time_to_linger() {
  Instant until{};
  for_each([&](WireShard& shard) { until = std::max(until, shard.may_leave_at()); });
  return until - Clock::now();
}

}  // namespace uroce::roce
