#include "transport/roce/wire.h"

#include <sys/prctl.h>

#include "engine/loopback.h"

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

Wire::Running::Running(Wire& wire, const link::Capture* capture)
    : links(wire.engine_, wire.lock_, wire.settings_, wire.device_names_, wire.counters_, capture),
      connections(wire.engine_, wire.linger_, links, wire.counters_, capture) {}

Wire::Wire(engine::Engine& engine, const Settings& settings, link::Counters& counters)
    : engine_(engine),
      settings_(settings.wire),
      always_(settings_.always || is_out_of_reach()),
      linger_(std::chrono::milliseconds{settings.profile.linger_ms}),
      lock_(engine.lock_of(engine::kWireShard)),
      device_names_(settings.device_names),
      counters_(counters) {
  if (!settings_.capture.empty()) capture_.emplace(settings_.capture, engine.self().peer_id());
}

Wire::Running& Wire::running() {
  if (!running_) {
    auto started = std::make_unique<Running>(*this, capture_ ? &*capture_ : nullptr);
    engine_.progress().watch(
        started->links.readiness(), [this] { on_readable(); }, progress::Needs::kNothing);
    running_ = std::move(started);
    active_ = true;
  }
  return *running_;
}

void Wire::plan(engine::Route& route, PeerId peer) {
  const proto::NetworkHeader& header = route.header;
  if (route.is_local()) {
    // Frames that we make ourselves would leave the host and never come back.
    const engine::Process* process = engine_.peers().reach(peer).process;
    route.on_wire = !route.needs_raw_frames() && (always_ || (process != nullptr && process->identity().wants_wire));
  } else {
    route.on_wire = reaches_other_hosts() && route.from == engine::kNetdevPort;
  }
  if (!route.on_wire) return;
  link::Links& links = running().links;
  if (route.needs_raw_frames()) {
    links.open_raw_link();
    route.next_hop = link::find_neighbour(header.source, header.destination, links.interface_index());
    return;
  }
  if (!route.is_local() && !header.destination.is_multicast())
    link::check_route(header.source, header.destination, links.interface_index());
  links.listen_at(header.source);
  if (peer != PeerId::kNone) links.open_socket_for(route, peer);
}

void Wire::listen_for_datagrams(std::span<const proto::Gid> addresses) {
  for (const proto::Gid& address : addresses) running().links.listen_at(address);
  try {
    if (reaches_other_hosts()) running().links.open_raw_link();
  } catch (const Refusal&) {
    // Most programs never use a GID that needs it, and one that does is told when it makes an address handle.
  }
}

void Wire::join(const proto::Gid& group, std::span<const proto::Gid> sources) {
  if (!reaches_other_hosts()) return;
  for (const proto::Gid& source : sources) running().links.join(group, source);
}

void Wire::leave(const proto::Gid& group) {
  if (running_) running_->links.leave(group);
}

// Either end may ask for the wire. The other end's engine thread then has to open its sockets first.
Wire::Choice Wire::choose(const engine::SendWqe::Datagram& datagram, const engine::Process* local_target) noexcept {
  if (!datagram.route.is_local()) return datagram.route.on_wire ? Choice::kWire : Choice::kSharedMemory;
  if (local_target == nullptr || datagram.route.needs_raw_frames() ||
      (!always_ && !local_target->identity().wants_wire))
    return Choice::kSharedMemory;
  engine::QpView target{};
  const QpId id = qp_id(datagram.route.to.device, datagram.qpn);
  if (target.read(*local_target, id) != shm::Reading::kSound || target.type != IBV_QPT_UD ||
      !engine::can_receive(target.shared->state))
    return Choice::kSharedMemory;  // Which explains the loss.
  if (target.shared->on_wire == 0 && target.shared->wire_requested.exchange(1) == 0) local_target->signal(id);
  if (!active() && !start_requested_.exchange(true)) engine_.progress().wake_by(Clock::now());
  return target.shared->on_wire != 0 && active() ? Choice::kWire : Choice::kNotYet;
}

void Wire::send(const engine::QpContext& qp, const engine::SendWqe& entry, Psn psn, mem::LocalBytes& data) noexcept {
  const proto::Packet packet{.opcode = engine::datagram_opcode(entry),
                             .solicited = entry.has(IBV_SEND_SOLICITED),
                             .pkey = qp.pkey,
                             .destination = entry.datagram().qpn,
                             .psn = psn,
                             .qkey = engine::qkey_to_send(qp, entry),
                             .source = qp.qpn,
                             .immediate = entry.immediate};
  const std::lock_guard lock{lock_};
  link::Links& links = running_->links;
  data.copy_out(links.begin(entry.datagram().route, packet, entry.length), entry.length);
  if (!data.is_gone()) links.send(&qp);
  links.flush();
}

void Wire::send_packet(const engine::Route& route, const proto::Packet& packet, std::span<const std::byte> payload) {
  link::Links& links = running().links;
  if (route.needs_raw_frames()) links.open_raw_link();
  const std::lock_guard lock{lock_};
  running_->connections.send_acks();
  links.flush();
  std::ranges::copy(payload, links.begin(route, packet, payload.size()));
  links.send(nullptr);
  links.flush();
}

void Wire::catch_up() {
  running();
  const std::lock_guard lock{lock_};
  serve();
}

bool Wire::check_arrival(link::Arrival& arrival) {
  link::Links& links = running().links;
  const std::lock_guard lock{lock_};
  return links.check(arrival);
}

void Wire::record(const link::Arrival& arrival, PeerId sender) {
  if (!capture_) return;
  Connections& connections = running().connections;
  const std::lock_guard lock{lock_};
  connections.record(arrival, sender);
}

void Wire::count(diag::Counter counter) {
  const std::lock_guard lock{lock_};
  counters_.add(counter);
}

Wire::Attachment::Attachment(Wire& wire, engine::QpContext& qp, engine::SendQueue* queue) : wire_(wire) {
  Running& running = wire.running();
  // Another process may have planned the route of an XRC receive QP.
  qp.route.needs_raw_frames() ? running.links.open_raw_link() : running.links.listen_at(qp.route.header.source);
  const std::lock_guard lock{wire.lock_};
  connection_ = &running.connections.open(qp, queue);
}

Wire::Attachment::~Attachment() {
  const std::lock_guard lock{wire_.lock_};
  wire_.running_->connections.close(connection_->qp, Clock::now());
  wire_.running_->links.flush();
}

// A reply leaves before the ACK that was held back for it, in the same system call.
void Wire::Attachment::run() noexcept {
  Connections& connections = wire_.running_->connections;
  connections.run(*connection_, Clock::now());
  if (connection_->qp.state == IBV_QPS_ERR) connection_->responder.abandon();
  if (may_gather()) return wire_.keep_timers();
  connections.send_acks();
  wire_.finish_turn();
}

// A system call for each small message would cap a stream. With several unacknowledged, an ACK is on its way, and
// that or the program's next poll sends what has gathered.
bool Wire::Attachment::may_gather() const {
  constexpr uint32_t kStreamMessages = 8;
  constexpr size_t kWorthACall = 56 << 10;
  return connection_->requester && requester().messages_under_way() > kStreamMessages &&
         wire_.running_->links.staged_bytes() < kWorthACall && !fault::hooks_enabled();
}

void Wire::finish_turn() {
  running_->links.flush();
  keep_timers();
}

void Wire::keep_timers() {
  if (!watch_.is_programs()) engine_.progress().wake_by(running_->connections.next_deadline());
}

[[gnu::noinline]] void Wire::drive() noexcept {
  const Instant now = Clock::now();
  watch_.note_drive(now);
  const std::unique_lock lock{lock_, std::try_to_lock};
  if (!lock) return;
  Connections& connections = running_->connections;
  connections.send_acks();
  running_->links.flush();
  connections.receive(now);
  connections.run_timers(now);
  if (!watch_.is_programs()) connections.send_acks();  // Else at the program's next call, or our next look at it.
  finish_turn();
}

// Bounded, because the engine thread has other work. False if there was no packet.
bool Wire::serve() {
  constexpr int kBatchesPerTurn = 16;
  constexpr size_t kStreamPackets = 8;
  constexpr std::chrono::microseconds kStreamGap{100};
  Connections& connections = running_->connections;
  for (int batch = 0; batch < kBatchesPerTurn; ++batch) {
    const Instant now = Clock::now();
    const uint64_t sent_before = counters_.of(diag::Counter::kSent);
    const size_t received = connections.receive(now);
    connections.run_timers(now);
    connections.send_acks();
    finish_turn();
    if (received == 0) return batch > 0;
    if (received + counters_.of(diag::Counter::kSent) - sent_before >= kStreamPackets &&
        engine_.progress().is_current())
      engine_.progress().stay_awake_until(now + kStreamGap);
  }
  return true;
}

void Wire::on_readable() {
  if (!active()) return;
  std::unique_lock lock{lock_, std::try_to_lock};
  const bool program_would_read = !lock || watch_.program_is_waiting(Clock::now());
  if (!lock) lock.lock();
  const bool program_has_read = !serve();
  if (!watch_.should_hand_over(program_would_read || program_has_read)) return;
  engine_.progress().mute(running_->links.readiness(), true);
  watch_.give_to_program(true);
  engine_.progress().wake_by(Clock::now() + Watch::kCheckEvery);
}

void Wire::take_over() noexcept {
  if (!watch_.is_programs() || !watch_.give_to_program(false)) return;
  engine_.progress().mute(running_->links.readiness(), false);
  const std::lock_guard lock{lock_};
  running_->connections.send_acks();
  finish_turn();
}

void Wire::start_if_requested() {
  if (!start_requested_ || active()) return;
  running();
  engine_.progress().wake_by(Clock::now());  // For the datagrams that wait.
}

void Wire::add_peer_id(PeerId peer_id) {
  if (running_) running_->links.add_peer_id(peer_id);
}

void Wire::on_alarm() {
  if (!active()) return;
  const Instant now = Clock::now();
  if (watch_.is_programs() && watch_.program_is_near(now) && !fault::hooks_enabled())
    return engine_.progress().wake_by(now + Watch::kCheckEvery);
  take_over();
  const std::lock_guard lock{lock_};
  serve();
}

void Wire::on_peer_change() {
  if (!active()) return;
  const std::lock_guard lock{lock_};
  running_->connections.collect_proxied_atomics();
  finish_turn();
}

void Wire::send_last_acks() noexcept UROCE_LOCK_RULE(no_thread_safety_analysis) {
  constexpr std::chrono::milliseconds kPatienceAtExit{150};
  if (!active() || getpid() != pid_) return;
  for (const Instant deadline = Clock::now() + kPatienceAtExit; !lock_.try_lock(); sched_yield()) {
    if (Clock::now() > deadline) return;  // This very thread may be holding it.
  }
  const std::lock_guard lock{lock_, std::adopt_lock};
  running_->connections.send_acks();
  running_->links.send_held(kNever);
  running_->links.flush();
}

Duration Wire::time_to_linger() {
  take_over();
  const std::lock_guard lock{lock_};
  running_->links.flush();
  return std::max(running_->connections.last_request_at() + linger_, running_->links.all_sent_by()) - Clock::now();
}

}  // namespace uroce::roce
