#include "transport/srd/wire_requester.h"

#include "engine/gather.h"
#include "transport/srd/segments.h"

namespace uroce::srd {
namespace {

using namespace std::chrono_literals;
using Action = engine::RetryPolicy::Action;

constexpr uint32_t kBetweenAckRequests = 16;

void keep_listed(std::list<Request*>& list, Flight::Place& place, Request& request, bool is_listed) {
  if (is_listed == place.has_value()) return;
  is_listed ? void(place = list.insert(list.end(), &request)) : void(list.erase(*std::exchange(place, std::nullopt)));
}

uint8_t opcode_of(const engine::QpContext& qp, const engine::OpcodeInfo& info) {
  if (info.fetches()) return proto::kSrdReadOpcode;
  const uint8_t send = qp.type == IBV_QPT_UD ? proto::kSrdUdSendOpcode : proto::kSrdSendOpcode;
  return (info.operation == engine::Operation::kWrite ? proto::kSrdWriteOpcode : send) + (info.immediate ? 1 : 0);
}

// A stranger may have written its text, so that is only ever quoted.
Answer refusal_in(const proto::Packet& ack, const Request& request) {
  const std::string_view text{reinterpret_cast<const char*>(ack.payload.data()), ack.payload.size()};
  const auto status = static_cast<EfaStatus>(ack.syndrome);
  const bool is_known = proto::is_remote(status) && proto::wc_status_of(status) != IBV_WC_GENERAL_ERR;
  const auto& to = request.wqe->datagram();
  if (status == EfaStatus::kRemoteBadQp && text.empty()) {
    return Answer::failure(status, reject(rule::kPeerAbsent, "no process at {} has QP {:#x}",
                                          to.route.header.destination.text(), to.qpn.raw()));
  }
  return Answer::failure(
      is_known ? status : EfaStatus::kRemoteBadStatus,
      reject(rule::kRemoteError, "QP {:#x} at {} refused it{}{}", to.qpn.raw(), to.route.header.destination.text(),
             text.empty() ? "" : ", and says: ", text.substr(0, text.find('\0'))));
}

}  // namespace

WireRequester::WireRequester(engine::Engine& engine, engine::SendQueue& queue, link::PacketSink& sink,
                             roce::Paths& paths)
    : own_(engine.self().initiator(engine::wire_shard_of(queue.qp().qpn))),
      queue_(queue),
      qp_(queue.qp()),
      sink_(sink),
      paths_(paths),
      early_resend_(engine.options().early_resend),
      segment_bytes_(proto::mtu_bytes(qp_.attr.path_mtu) - proto::kSrdExtraHeaderBytes) {}

Destination& WireRequester::destination_of(const engine::SendWqe::Datagram& datagram) {
  constexpr size_t kBetweenSweeps = 16384;
  const Key key{datagram.qpn.raw(), datagram.route.user, datagram.route.header.destination.bytes};
  if (const auto known = destinations_.find(key); known != destinations_.end()) return known->second;
  if (destinations_.size() % kBetweenSweeps == 0)
    std::erase_if(destinations_,
                  [](const auto& entry) { return entry.second.requests == 0 && !entry.second.is_timed; });
  return destinations_.try_emplace(key, qp_, early_resend_, paths_.to(datagram.route, datagram.qpn)).first->second;
}

void WireRequester::add(Request& request, Instant now) {
  Destination& destination = destination_of(request.wqe->datagram());
  // What ICMP said before may be of a time when the peer had yet to start.
  if (destination.requests++ == 0) destination.path->on_heard(now), destination.retries.reset();
  if (by_slot_.size() <= request.slot) by_slot_.resize(request.slot + 1);
  by_slot_[request.slot] = &request;
  request.flight = {&destination, ++last_id_, segments_in(request.wqe->length, segment_bytes_)};
  update(request);
  transmit(destination, now);
}

void WireRequester::cancel(Request& request) {
  Flight& flight = request.flight;
  flight.sent = flight.done = flight.segments;
  flight.paused_until = kNever;
  update(request);
  --flight.destination->requests;
  by_slot_[request.slot] = nullptr;
}

void WireRequester::finish(Request& request, Answer answer) {
  cancel(request);
  request.listener.on_answer(request, answer, nullptr);
}

uint32_t WireRequester::weight_of(const Request& request) const {
  return roce::weight_of(std::min<uint32_t>(request.wqe->length, segment_bytes_));
}

// After any change to its counts.
void WireRequester::update(Request& request) {
  Flight& flight = request.flight;
  Destination& destination = *flight.destination;
  const uint32_t weight = (flight.sent - flight.done) * weight_of(request);
  destination.in_flight += weight - std::exchange(flight.weight, weight);
  const bool is_paused = flight.paused_until != kNever;
  keep_listed(destination.ready, flight.among_ready, request, flight.sent < flight.segments && !is_paused);
  keep_listed(destination.unanswered, flight.among_unanswered, request, flight.sent > flight.done);
  keep_listed(paused_, flight.among_paused, request, is_paused);
}

void WireRequester::transmit(Destination& destination, Instant now) {
  while (!destination.ready.empty() && destination.in_flight < destination.window.size()) {
    Request& request = *destination.ready.front();
    Flight& flight = request.flight;
    const uint32_t room = (destination.window.size() - destination.in_flight - 1) / weight_of(request) + 1;
    const uint32_t most = request.wqe->info().fetches() ? std::min(room, kMostSegmentsAsked) : room;
    const uint32_t count = std::min(most, flight.segments - flight.sent);
    if (!send(request, flight.sent, count)) continue;
    flight.sent += count;
    update(request);
  }
  start_timers(destination, now);
}

void WireRequester::start_timers(Destination& destination, Instant now) {
  if (destination.unanswered.empty()) return destination.retries.on_queued();
  // Where packets are being lost, silence most likely means another loss.
  destination.retries.on_sent(now, {}, now < destination.lossy_until ? 0.125 : 1);
  deadline_ = std::min(deadline_, destination.retries.deadline());
  if (!std::exchange(destination.is_timed, true)) timed_.push_back(&destination);
}

// False if the request has failed instead.
bool WireRequester::send(Request& request, uint32_t first, uint32_t count) {
  engine::SendWqe& wqe = *request.wqe;
  Flight& flight = request.flight;
  engine::Pieces pieces;
  if (const Status local = engine::gather(own_, qp_, wqe, pieces.data()); !local.ok())
    return finish(request, Answer::failure(EfaStatus::kInvalidLkey, local)), false;
  const bool fetches = wqe.info().fetches();
  proto::Packet packet{
      .opcode = opcode_of(qp_, wqe.info()),
      .solicited = qp_.unsolicited_writes != nullptr,
      .destination = wqe.datagram().qpn,
      .qkey = wqe.datagram().qkey,
      .source = qp_.qpn,
      .address = wqe.remote.address,
      .rkey = wqe.remote.rkey,
      .length = wqe.length,
      .immediate = fetches ? htobe32(count) : wqe.immediate,
      .srd = {static_cast<uint32_t>(flight.id >> 32), static_cast<uint32_t>(flight.id), request.slot, segment_bytes_}};
  mem::LocalBytes data = engine::bytes_of(wqe, pieces.data());
  if (!fetches) data.skip(size_t{first} * segment_bytes_);
  const uint32_t end = first + (fetches ? 1 : count);
  for (uint32_t segment = first; segment < end; ++segment) {
    packet.psn = flight.newest = std::exchange(next_psn_, next_psn_ + 1);
    packet.srd.segment = segment;
    packet.ack_request = segment + 1 == end || (segment + 1 - first) % kBetweenAckRequests == 0;
    const uint32_t size = fetches ? 0 : bytes_in_segment(wqe.length, segment_bytes_, segment);
    data.copy_out(sink_.begin(wqe.datagram().route, packet, size), size);
    if (data.is_gone())
      return finish(request, Answer::failure(EfaStatus::kInvalidLkey, engine::local_memory_gone())), false;
    sink_.send(&qp_);
  }
  if (first < flight.sent_ever && !request.was_not_ready) queue_.count_resent(std::min(flight.sent_ever, end) - first);
  flight.sent_ever = std::max(flight.sent_ever, first + count);
  std::list<Request*>& unanswered = flight.destination->unanswered;
  if (flight.among_unanswered) unanswered.splice(unanswered.end(), unanswered, *flight.among_unanswered);
  return true;
}

// Null for a late answer.
Request* WireRequester::addressee_of(const proto::Packet& packet, const engine::Route& from) const {
  Request* request = packet.srd.slot < by_slot_.size() ? by_slot_[packet.srd.slot] : nullptr;
  if (request == nullptr || request->flight.id != (uint64_t{packet.srd.incarnation} << 32 | packet.srd.sequence))
    return nullptr;
  const engine::SendWqe::Datagram& to = request->wqe->datagram();
  const bool is_from_its_target =
      to.qpn == packet.source && to.route.user == from.user && to.route.header.destination == from.header.destination;
  return is_from_its_target && packet.srd.segment <= request->flight.sent_ever ? request : nullptr;
}

void WireRequester::on_response(const proto::Packet& packet, const engine::Route& from, Instant now) {
  Request* request = addressee_of(packet, from);
  if (request == nullptr) return;
  Destination& destination = *request->flight.destination;
  destination.has_answered = true;
  destination.path->on_heard(now);
  if (packet.congestion_bits != 0) destination.window.on_notice();
  const bool is_last_for_its_psn =
      packet.opcode == proto::kSrdAckOpcode ? on_ack(*request, packet, now) : on_data(*request, packet);
  // The way there keeps its order, so what was sent earlier has had its answer or never will.
  take_as_lost(destination, is_last_for_its_psn ? packet.psn + 1 : packet.psn, now);
  transmit(destination, now);
}

void WireRequester::advance(Request& request, uint32_t done) {
  Flight& flight = request.flight;
  if (done <= flight.done) return;
  flight.destination->window.on_acknowledged((done - flight.done) * weight_of(request));
  flight.destination->retries.on_progress();
  flight.done = done;
  flight.sent = std::max(flight.sent, done);
  done == flight.segments ? finish(request, Answer::success()) : update(request);
}

bool WireRequester::on_ack(Request& request, const proto::Packet& packet, Instant now) {
  Flight& flight = request.flight;
  const auto status = static_cast<EfaStatus>(packet.syndrome);
  const bool is_to_wait = status == EfaStatus::kRemoteNotReady || status == EfaStatus::kBusy;
  if (status != EfaStatus::kOk && !is_to_wait) {
    flight.destination->retries.on_progress();
    return finish(request, refusal_in(packet, request)), true;
  }
  const uint32_t taken = request.wqe->info().fetches() ? flight.done : packet.srd.segment;
  // A later copy may yet be taken, so only the answer to the newest can say that the message was not.
  if (packet.psn != flight.newest || taken == flight.segments) return advance(request, taken), true;
  if (taken < flight.done && qp_.type != IBV_QPT_UD) flight.done = taken;  // The target has forgotten it.
  advance(request, taken);
  if (!is_to_wait) return update(request), true;

  flight.destination->retries.on_progress();
  flight.sent = flight.done;
  flight.paused_until = now + proto::rnr_delay(qp_.attr.min_rnr_timer);
  deadline_ = std::min(deadline_, flight.paused_until);
  update(request);
  if (status == EfaStatus::kRemoteNotReady) request.listener.on_answer(request, {Answer::Kind::kNotReady}, nullptr);
  return true;
}

bool WireRequester::on_data(Request& request, const proto::Packet& packet) {
  engine::SendWqe& wqe = *request.wqe;
  const Flight& flight = request.flight;
  const uint32_t segment = packet.srd.segment;
  if (!wqe.info().fetches() || segment != flight.done ||
      packet.payload.size() != bytes_in_segment(wqe.length, segment_bytes_, segment))
    return packet.ack_request;
  const Status placed = place_fetched(own_, qp_, wqe, size_t{segment} * segment_bytes_, packet.payload);
  placed.ok() ? advance(request, segment + 1) : finish(request, Answer::failure(EfaStatus::kInvalidLkey, placed));
  return packet.ack_request;
}

void WireRequester::take_as_lost(Destination& destination, Psn before, Instant now) {
  while (!destination.unanswered.empty() && destination.unanswered.front()->flight.newest.ahead_of(before) < 0) {
    Request& request = *destination.unanswered.front();
    destination.window.on_loss();
    destination.lossy_until = now + 100ms;
    if (qp_.type == IBV_QPT_UD) {
      advance(request, request.flight.sent);
    } else {
      request.flight.sent = request.flight.done;
      update(request);
    }
  }
}

void WireRequester::give_up(Destination& destination, EfaStatus status, Status cause) {
  const diag::ReasonKept reason;
  for (Request* request : by_slot_) {
    if (request != nullptr && request->flight.destination == &destination)
      finish(*request, Answer::failure(status, reject(*cause.broken, "{}", reason.text())));
  }
}

// Most silences are a peer that waits for a core, so we send as little as will tell: the newest segment again.
void WireRequester::on_silence(Destination& destination, Instant now) {
  const Action action = destination.retries.on_timer(now);
  if (action == Action::kWait || destination.unanswered.empty()) return;
  if (qp_.type == IBV_QPT_UD) return take_as_lost(destination, next_psn_, now);
  Request& newest = *destination.unanswered.back();
  const engine::SendWqe::Datagram& to = newest.wqe->datagram();
  const std::string host = to.route.header.destination.text();
  const link::IcmpError* error = destination.path->icmp_error(now);
  // A host's card would answer for a process that is not there.
  if (error != nullptr && error->kind == link::IcmpError::Kind::kPortClosed) {
    return give_up(destination, EfaStatus::kRemoteBadQp,
                   reject(rule::kPeerAbsent, "no process at {} has QP {:#x}: {}", host, to.qpn.raw(), error->text()));
  }
  if (sink_.finds_nobody_at(to.route, to.qpn)) {
    return give_up(destination, EfaStatus::kRemoteBadQp,
                   reject(rule::kPeerAbsent, "the process of QP {:#x} has exited", to.qpn.raw()));
  }
  if (action == Action::kResend) return void(send(newest, newest.flight.sent - 1, 1));
  give_up(destination, destination.has_answered ? EfaStatus::kUnresponsiveRemote : EfaStatus::kUnreachableRemote,
          reject(rule::kNoAnswer,
                 "QP {:#x} at {} has {}{}{}\n  fix: see whether the peer's process is stopped or a port is down, and "
                 "that UDP port 4791 gets through",
                 to.qpn.raw(), host, destination.has_answered ? "stopped answering" : "never answered",
                 error != nullptr ? "; " : "", error != nullptr ? error->text() : ""));
}

void WireRequester::run_timers(Instant now) {
  if (now < deadline_) return;
  deadline_ = kNever;
  // Each pause is as long as the others, so they end in order.
  while (!paused_.empty() && paused_.front()->flight.paused_until <= now) {
    Request& request = *paused_.front();
    request.flight.paused_until = kNever;
    update(request);
    transmit(*request.flight.destination, now);
  }
  if (!paused_.empty()) deadline_ = std::min(deadline_, paused_.front()->flight.paused_until);
  for (Destination* destination : std::exchange(timed_, {})) {
    destination->is_timed = false;
    on_silence(*destination, now);
    transmit(*destination, now);
  }
}

}  // namespace uroce::srd
