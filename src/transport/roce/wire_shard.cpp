#include "transport/roce/wire_shard.h"

namespace uroce::roce {

WireShard::WireShard(engine::Engine& engine, engine::Shard shard, const link::Port& port, Duration linger)
    : engine_(engine),
      lock_(engine.lock_of(shard)),
      linger_(linger),
      own_thread_(shard == engine::kFirstWireShard
                      ? nullptr
                      : std::make_unique<progress::EngineThread>(engine.control(), index_of(shard))),
      thread_(own_thread_ ? *own_thread_ : engine.progress()),
      interface_(port.settings.netdev.empty() ? link::Interface{} : link::read_interface(port.settings.netdev)),
      inboxes_(engine, shard, interface_.index, port.counters, port.capture != nullptr ? 1 : proto::kLongestRun),
      outbox_(engine, thread_, port, interface_, inboxes_),
      connections_(engine, shard, linger, port, inboxes_, outbox_) {
  thread_.watch(
      inboxes_.readiness(), [this] { on_readable(); }, progress::Needs::kNothing);
  if (!own_thread_) return;
  thread_.start({.on_start = diag::mark_own_thread, .on_alarm = [this] { on_alarm(); }});
  if (engine.progress().ends_with_last_thread()) end_with_last_thread();
}

[[gnu::noinline]] bool WireShard::has_room_for(const engine::QpContext& qp,
                                               const engine::SendWqe::Datagram& datagram) noexcept {
  const std::lock_guard lock{lock_};
  const Instant now = Clock::now();
  Path& path = *connections_.paths().to(datagram.route, datagram.qpn);
  if (path.pacer().room(now) != 0) return true;
  path.probe_if_due(outbox_, datagram.route, qp.qpn, datagram.qpn, now);
  outbox_.flush();
  connections_.note_waiting_datagram();
  return false;
}

[[gnu::noinline]] void WireShard::send_datagram(const engine::QpContext& qp, const engine::SendWqe& entry, Psn psn,
                                                mem::LocalBytes& data) noexcept {
  const auto& [route, qpn, qkey, ah_number, stream, dc_key] = entry.datagram();
  const proto::Packet packet{.opcode = engine::datagram_opcode(entry),
                             .solicited = entry.has(IBV_SEND_SOLICITED),
                             .pkey = qp.pkey,
                             .destination = qpn,
                             .psn = psn,
                             .qkey = engine::qkey_to_send(qp, entry),
                             .source = qp.qpn,
                             .immediate = entry.immediate};
  const std::lock_guard lock{lock_};
  data.copy_out(outbox_.begin(route, packet, entry.length), entry.length);
  if (data.is_gone()) return;
  outbox_.send(&qp);
  Path& path = *connections_.paths().to(route, qpn);
  path.pacer().on_sent(weight_of(entry.length));
  path.probe_if_due(outbox_, route, qp.qpn, qpn, Clock::now());
  outbox_.flush();
}

[[gnu::noinline]] void WireShard::run(Connections::Connection& connection) noexcept {
  const Instant now = Clock::now();
  Connections::note_post(connection, now);
  if (connections_.owes_acks() && !may_ack_after_reply(connection)) connections_.send_acks();
  connections_.run(connection, now);
  if (connection.qp.state == IBV_QPS_ERR) connection.responder.abandon();
  if (may_gather(connection)) return keep_timers();
  connections_.send_acks();
  finish_turn();
}

// An ACK that was held back leaves in the same system call as the reply. Between programs that spin, a second datagram
// would add a third to the latency, and only a datagram's last packet may be shorter than the others. So there the ACK
// follows a reply of one packet, and uroce at the other end turns the two round.
bool WireShard::may_ack_after_reply(const Connections::Connection& connection) const {
  return watch_.is_programs() && !connection.qp.route.leads_to_other_user() && connection.requester &&
         connection.requester->has_one_packet_to_send();
}

// A system call for each small message would cap a stream. With several unacknowledged, an ACK is on its way, and
// that or the program's next poll sends what has gathered.
bool WireShard::may_gather(const Connections::Connection& connection) const {
  constexpr uint32_t kStreamMessages = 8;
  constexpr size_t kWorthACall = 56 << 10;
  return connection.requester && connection.requester->messages_under_way() > kStreamMessages &&
         outbox_.staged_bytes() < kWorthACall && !fault::hooks_enabled();
}

size_t WireShard::finish_turn() {
  const size_t sent = outbox_.flush();
  keep_timers();
  return sent;
}

void WireShard::keep_timers() {
  if (!watch_.is_programs()) thread_.wake_by(connections_.next_deadline());
}

[[gnu::noinline]] void WireShard::drive() noexcept {
  const Instant now = Clock::now();
  watch_.note_drive(now);
  const std::unique_lock lock{lock_, std::try_to_lock};
  if (!lock) return;
  connections_.send_acks();
  outbox_.flush();
  connections_.receive(now);
  connections_.run_timers(now);
  if (!watch_.is_programs()) connections_.send_acks();  // Else at the program's next call, or our next look at it.
  finish_turn();
}

// Bounded, because the thread has other work. False if there was no packet.
bool WireShard::serve() {
  constexpr int kBatchesPerTurn = 16;
  constexpr size_t kStreamPackets = 8;
  constexpr std::chrono::microseconds kStreamGap{100};
  for (int batch = 0; batch < kBatchesPerTurn; ++batch) {
    const Instant now = Clock::now();
    const size_t received = connections_.receive(now);
    connections_.run_timers(now);
    connections_.send_urgent_acks(now);
    const size_t sent = finish_turn();
    if (connections_.may_datagrams_go_on()) engine_.progress().wake_by(now);
    if (received == 0) return batch > 0;
    if (received + sent < kStreamPackets) break;  // Another look would most likely find nothing, and delay a sleeper.
    const bool is_stream = now < std::exchange(last_full_batch_at_, now) + 4 * kStreamGap;
    if (is_stream && thread_.is_current()) thread_.stay_awake_until(now + kStreamGap);
  }
  return true;
}

void WireShard::on_readable() {
  std::unique_lock lock{lock_, std::try_to_lock};
  const bool program_would_read = !lock || watch_.program_is_waiting(Clock::now());
  if (!lock) lock.lock();
  const bool program_has_read = !serve();
  lock.unlock();
  if (!watch_.should_hand_over(program_would_read || program_has_read)) return;
  thread_.mute(inboxes_.readiness(), true);
  watch_.give_to_program(true);
  // It may have armed its CQ a moment ago, and found nothing to give back.
  watch_.program_is_asleep() ? take_over() : thread_.wake_by(Clock::now() + Watch::kCheckEvery);
}

[[gnu::noinline]] void WireShard::before_sleep() noexcept {
  watch_.note_sleep();
  take_over();
}

bool WireShard::prepare_to_doze(Instant& until) noexcept {
  const std::unique_lock lock{lock_, std::try_to_lock};
  if (!lock) return false;
  connections_.send_acks();
  finish_turn();
  if (!connections_.awaits_answers()) return false;
  until = std::min(until, connections_.next_deadline());
  watch_.note_drive(until);  // It is watching the sockets until then.
  return true;
}

void WireShard::take_over() noexcept {
  if (!watch_.is_programs() || !watch_.give_to_program(false)) return;
  thread_.mute(inboxes_.readiness(), false);
  send_acks();
}

void WireShard::send_acks() {
  const std::lock_guard lock{lock_};
  connections_.send_acks();
  finish_turn();
}

void WireShard::catch_up() {
  constexpr int kMostTurns = 64;
  const std::lock_guard lock{lock_};
  for (int turn = 0; turn < kMostTurns && serve(); ++turn) {
  }
}

void WireShard::on_alarm() {
  const Instant now = Clock::now();
  if (watch_.is_programs() && watch_.program_is_near(now) && !fault::hooks_enabled())
    return thread_.wake_by(watch_.next_check(now));
  take_over();
  const std::lock_guard lock{lock_};
  serve();
}

void WireShard::on_peer_change() {
  const std::lock_guard lock{lock_};
  connections_.collect_proxied_atomics();
  finish_turn();
}

void WireShard::send_last_acks(Instant at_latest) noexcept UROCE_LOCK_RULE(no_thread_safety_analysis) {
  for (; !lock_.try_lock(); sched_yield()) {
    if (Clock::now() > at_latest) return;  // This very thread may be holding it.
  }
  const std::lock_guard lock{lock_, std::adopt_lock};
  connections_.send_acks();
  outbox_.send_held(kNever);
  outbox_.flush();
}

Instant WireShard::may_leave_at() {
  before_sleep();
  const std::lock_guard lock{lock_};
  outbox_.flush();
  return std::max(connections_.last_request_at() + linger_, outbox_.all_sent_by());
}

}  // namespace uroce::roce
