#include "cm/protocol.h"

#include "proto/timers.h"

namespace uroce::cm {
namespace {

using proto::CmKind;
using proto::CmMessage;
using proto::CmReason;
using proto::CmSubject;
using enum Exchange::State;

// What Linux asks for while its program thinks: 69 s.
constexpr uint8_t kThinkingTime = 24;
// A stranger's REQ chooses our timers, so they are kept within reason.
constexpr uint8_t kShortestTimer = 14;
constexpr uint8_t kLongestTimer = 24;

// A card takes milliseconds to set up a QP, and programs count on that for their server to start listening: perftest
// does. We are faster, so a request that finds nobody is repeated after the listener wait divided by each of these.
constexpr std::array kListenerWaitDivisors{20, 1};

bool finds_nobody(const CmMessage& answer) {
  return (answer.kind == CmKind::kRej && answer.reason == CmReason::kInvalidService) ||
         (answer.kind == CmKind::kSidrRep && answer.reason == CmReason::kSidrUnsupported);
}

Duration timer_of(uint8_t code) { return proto::ack_timeout(std::clamp(code, kShortestTimer, kLongestTimer)); }

Duration time_to_answer(const Exchange& exchange) {
  return timer_of(exchange.passive ? exchange.request.senders_timeout : exchange.request.receivers_timeout);
}

auto peer_key(const CmPath& path, auto number) {
  return std::tuple{path.route.header.destination.bytes, path.route.user, static_cast<uint32_t>(number)};
}

CmMessage addressed(const Exchange& exchange, CmKind kind, CmMessage message = {}) {
  message.kind = kind;
  message.transaction = exchange.request.transaction;
  message.sender = exchange.id;
  message.receiver = exchange.peers_id;
  if (kind == CmKind::kDreq) {
    message.qpn = exchange.peers_qpn();
    message.private_data.front() = static_cast<std::byte>(exchange.ends_in_order);
  }
  return message;
}

CmSubject last_heard(const Exchange& exchange) {
  if (exchange.state == kRequestReceived) return CmSubject::kReq;
  return exchange.state == kReplyReceived ? CmSubject::kRep : CmSubject::kOther;
}

CmMessage rejection(const Exchange& exchange, CmReason reason, CmMessage message = {}) {
  message.subject = last_heard(exchange);
  message.service = exchange.request.service;
  message.guid = exchange.passive ? exchange.reply.guid : exchange.request.guid;
  message.reason = exchange.is_lookup() ? CmReason::kSidrRejected : reason;
  return addressed(exchange, exchange.is_lookup() ? CmKind::kSidrRep : CmKind::kRej, message);
}

CmMessage mra(const Exchange& exchange) {
  return addressed(exchange, CmKind::kMra, {.senders_timeout = kThinkingTime, .subject = last_heard(exchange)});
}

// What is sent when the party lets go, or dies.
std::optional<CmMessage> last_mad(const Exchange& exchange) {
  switch (exchange.state) {
    case kRequestSent:
      return exchange.is_lookup() ? std::nullopt : std::optional{rejection(exchange, CmReason::kTimeout)};
    case kRequestReceived:
    case kReplySent:
    case kReplyReceived: return rejection(exchange, CmReason::kConsumer);
    case kEstablished:
    case kDisconnectSent: return addressed(exchange, CmKind::kDreq);
    case kDisconnectReceived: return exchange.last_sent;
    default: return std::nullopt;
  }
}

CmMessage awaiting_answer(const Exchange& exchange) {
  return exchange.state == kDisconnectSent ? addressed(exchange, CmKind::kDreq) : exchange.last_sent;
}

// Our own user's processes are trusted. Any other sender speaks only for the connections that lead to it.
bool may_speak_for(const CmPath& sender, const CmPath& connection) {
  return sender.route.header.destination == connection.route.header.destination &&
         (!sender.leads_to_packets() ||
          (sender.route.user == connection.route.user && sender.route.on_wire == connection.route.on_wire));
}

void tell(Exchange& exchange, Notice notice, const CmMessage& cause) {
  if (exchange.party != nullptr) exchange.party->notice(notice, cause);
}

}  // namespace

Exchange& Protocol::create(bool passive, const CmPath& path, const CmMessage& request) {
  proto::CommId id{};
  do {
    id = static_cast<proto::CommId>(static_cast<uint32_t>(peer_id_) << 24 | (++last_id_ & 0xff'ffff));
  } while (exchanges_.contains(id));
  return exchanges_[id] = {passive ? kRequestReceived : kRequestSent, passive, id, request.sender, path, request};
}

void Protocol::erase(Exchange& exchange) {
  const PeerKey key = peer_key(exchange.path, exchange.peers_id);
  if (const auto found = by_peers_id_.find(key); found != by_peers_id_.end() && found->second == &exchange) {
    by_peers_id_.erase(found);
    if (exchange.state == kTimeWait && !exchange.is_lookup() && finished_.insert(key).second)
      finished_until_.emplace(exchange.deadline, key);
  }
  set_deadline(exchange, kNever);
  exchanges_.erase(exchange.id);
}

void Protocol::set_deadline(Exchange& exchange, Instant deadline) {
  deadlines_.erase({exchange.deadline, exchange.id});
  exchange.deadline = deadline;
  if (deadline != kNever) deadlines_.emplace(deadline, exchange.id);
}

Instant Protocol::next_deadline() const {
  return std::min(deadlines_.empty() ? kNever : deadlines_.begin()->first,
                  finished_until_.empty() ? kNever : finished_until_.begin()->first);
}

void Protocol::enter(Exchange& exchange, State state, Instant now) {
  exchange.state = state;
  exchange.acknowledged = false;
  exchange.retries_left = exchange.request.max_retries;
  Instant deadline = kNever;
  if (state == kRequestSent || state == kReplySent || state == kDisconnectSent)
    deadline = now + time_to_answer(exchange);
  if (state == kTimeWait) deadline = now + timer_of(exchange.request.ack_timeout);
  set_deadline(exchange, deadline);

  const auto qp = by_peers_qp_.find(peer_key(exchange.path, exchange.peers_qpn()));
  if (state >= kTimeWait && qp != by_peers_qp_.end() && qp->second == &exchange) by_peers_qp_.erase(qp);
  if (state != kDisconnectSent && state != kClosed) host_.send_at_death(exchange.path, exchange.id, last_mad(exchange));
}

void Protocol::move_on(Exchange& exchange, State state, Notice notice, const CmMessage& cause, Instant now) {
  enter(exchange, state, now);
  tell(exchange, notice, cause);
  if (exchange.party == nullptr && state >= kTimeWait) erase(exchange);
}

void Protocol::send(Exchange& exchange, const CmMessage& message) {
  exchange.last_sent = message;
  exchange.is_pausing = false;
  exchange.icmp_error.reset();
  host_.send(exchange.path, message);
}

Exchange& Protocol::request(Party& party, const CmPath& path, CmMessage message, Instant now) {
  Exchange& exchange = create(false, path, message);
  exchange.party = &party;
  if (is_last_try(exchange)) host_.look_for_listener(exchange, true);
  exchange.request.sender = exchange.id;
  exchange.request.transaction = static_cast<uint32_t>(exchange.id);
  send(exchange, exchange.request);
  enter(exchange, kRequestSent, now);
  return exchange;
}

bool Protocol::reply(Exchange& exchange, CmMessage message, Instant now) {
  if (exchange.state != kRequestReceived) return false;
  message.service = exchange.request.service;
  exchange.reply = addressed(exchange, exchange.is_lookup() ? CmKind::kSidrRep : CmKind::kRep, message);
  send(exchange, exchange.reply);
  enter(exchange, exchange.is_lookup() ? kTimeWait : kReplySent, now);
  return true;
}

bool Protocol::refuse(Exchange& exchange, CmMessage message, Instant now) {
  if (exchange.state >= kEstablished || (exchange.is_lookup() && !exchange.passive)) return false;
  send(exchange, rejection(exchange, message.reason, message));
  // The other side may take itself for connected, and would never ask again. So we go on until it answers.
  enter(exchange, exchange.state == kReplySent ? kDisconnectSent : kTimeWait, now);
  return true;
}

bool Protocol::confirm(Exchange& exchange, Instant now) {
  if (exchange.state != kReplyReceived) return false;
  send(exchange, addressed(exchange, CmKind::kRtu));
  enter(exchange, kEstablished, now);
  return true;
}

bool Protocol::assume_confirmed(Exchange& exchange, Instant now) {
  if (exchange.state != kReplySent) return false;
  move_on(exchange, kEstablished, Notice::kEstablished, exchange.last_sent, now);
  return true;
}

void Protocol::disconnect(Exchange& exchange, Instant now) {
  if (exchange.state == kEstablished) {
    send(exchange, addressed(exchange, CmKind::kDreq));
    enter(exchange, kDisconnectSent, now);
  } else if (exchange.state == kDisconnectReceived) {
    host_.send(exchange.path, exchange.last_sent);
    enter(exchange, kTimeWait, now);
  }
}

void Protocol::release(Exchange& exchange, Instant now) {
  exchange.party = nullptr;
  if (exchange.state >= kEstablished) {
    disconnect(exchange, now);
  } else if (const auto message = last_mad(exchange)) {
    refuse(exchange, *message, now);
  }
  if (exchange.state != kDisconnectSent) erase(exchange);
}

void Protocol::answer_for_nobody(const CmMessage& message, const CmPath& path) {
  if (const auto answer = proto::answer_for_nobody(message)) host_.send(path, *answer);
}

// A QP that is connected here already has been reset without our hearing of it. Both connections end.
bool Protocol::claim_peers_qp(Exchange& exchange, Instant now) {
  const auto [entry, added] = by_peers_qp_.try_emplace(peer_key(exchange.path, exchange.peers_qpn()), &exchange);
  if (added) return true;
  Exchange& old = *entry->second;
  send(exchange, rejection(exchange, CmReason::kStale));
  if (old.state == kEstablished) disconnect(old, now);
  return false;
}

void Protocol::on_repeated_request(Exchange& exchange) {
  if (exchange.state == kRequestReceived) {
    if (!exchange.is_lookup()) host_.send(exchange.path, mra(exchange));
  } else if (const CmKind kind = exchange.last_sent.kind;
             kind == CmKind::kRej || kind == CmKind::kSidrRep || exchange.state == kReplySent) {
    host_.send(exchange.path, exchange.last_sent);
  }
}

void Protocol::on_request(const CmMessage& message, const CmPath& path, Instant now) {
  const PeerKey key = peer_key(path, message.sender);
  if (const auto known = by_peers_id_.find(key); known != by_peers_id_.end())
    return on_repeated_request(*known->second);
  Exchange& exchange = create(true, path, message);
  if (finished_.contains(key)) {
    send(exchange, rejection(exchange, CmReason::kStale));
    return erase(exchange);
  }
  if (!exchange.is_lookup() && !claim_peers_qp(exchange, now)) return erase(exchange);

  using enum Host::Admission;
  const auto admission = host_.admit(exchange);
  if (admission == kAdmitted) {
    by_peers_id_[key] = &exchange;
    return enter(exchange, kRequestReceived, now);
  }
  // A full backlog says nothing, so that the request comes again.
  if (admission == kNoListener) answer_for_nobody(message, path);
  if (admission == kWrongType) send(exchange, rejection(exchange, CmReason::kConsumer));
  enter(exchange, kClosed, now);
  erase(exchange);
}

bool Protocol::on_reply(Exchange& exchange, const CmMessage& message, Instant now) {
  if (exchange.passive) return false;
  if (exchange.state == kRequestSent) {
    exchange.reply = message;
    exchange.peers_id = message.sender;
    exchange.path.peer = peer_id_of(message.sender);
    exchange.state = kReplyReceived;
    if (claim_peers_qp(exchange, now)) {
      move_on(exchange, kReplyReceived, Notice::kReply, message, now);
    } else {
      move_on(exchange, kTimeWait, Notice::kRejected, exchange.last_sent, now);
    }
  } else if (exchange.state == kReplyReceived) {
    host_.send(exchange.path, mra(exchange));
  } else if (exchange.state == kEstablished) {
    host_.send(exchange.path, exchange.last_sent);
  } else if (exchange.state >= kTimeWait) {
    answer_for_nobody(message, exchange.path);
  }
  return true;
}

bool Protocol::on_rejection(Exchange& exchange, const CmMessage& message, Instant now) {
  if (exchange.state >= kDisconnectReceived) return false;
  move_on(exchange, kTimeWait, exchange.state == kDisconnectSent ? Notice::kDisconnected : Notice::kRejected, message,
          now);
  return true;
}

// As on Linux, the answer waits for the program's own rdma_disconnect.
bool Protocol::on_disconnect_request(Exchange& exchange, const CmMessage& message, Instant now) {
  const CmMessage answer{CmKind::kDrep, message.transaction, exchange.id, message.sender};
  switch (exchange.state) {
    case kReplySent:
    case kEstablished:
      exchange.last_sent = answer;
      move_on(exchange, kDisconnectReceived, Notice::kDisconnected, message, now);
      return true;
    case kDisconnectReceived: return true;
    case kRequestReceived: return false;
    default:
      host_.send(exchange.path, answer);
      on_rejection(exchange, {.kind = CmKind::kRej, .reason = CmReason::kConsumer}, now);
      return true;
  }
}

bool Protocol::is_last_try(const Exchange& exchange) const {
  return listener_wait_ == Duration{} || exchange.pauses == kListenerWaitDivisors.size();
}

// False if the message makes no sense in this state.
bool Protocol::on_message(Exchange& exchange, const CmMessage& message, Instant now) {
  if (exchange.is_lookup() != (message.kind == CmKind::kSidrRep)) return false;
  if (exchange.is_pausing && finds_nobody(message)) return true;  // Each fragment of a request is answered.
  if (exchange.state == kRequestSent && finds_nobody(message) && !is_last_try(exchange)) {
    exchange.is_pausing = true;
    host_.send_at_death(exchange.path, exchange.id, std::nullopt);
    exchange.path.peer = PeerId::kNone;
    set_deadline(exchange, now + listener_wait_ / kListenerWaitDivisors.at(exchange.pauses++));
    return true;
  }
  const auto advance = [&](State from, State to, Notice notice) {
    if (exchange.state != from) return false;
    move_on(exchange, to, notice, message, now);
    return true;
  };
  switch (message.kind) {
    case CmKind::kSidrRep:
      return advance(kRequestSent, kClosed,
                     message.reason == CmReason::kSidrSuccess ? Notice::kEstablished : Notice::kRejected);
    case CmKind::kRep: return on_reply(exchange, message, now);
    case CmKind::kRtu: return advance(kReplySent, kEstablished, Notice::kEstablished);
    case CmKind::kRej: return on_rejection(exchange, message, now);
    case CmKind::kDreq: return on_disconnect_request(exchange, message, now);
    case CmKind::kDrep: return advance(kDisconnectSent, kTimeWait, Notice::kDisconnected);
    default:
      if (exchange.state != (message.subject == CmSubject::kReq ? kRequestSent : kReplySent) ||
          std::exchange(exchange.acknowledged, true))
        return false;
      set_deadline(exchange, now + timer_of(message.senders_timeout));
      return true;
  }
}

void Protocol::receive(const CmMessage& message, const CmPath& path, Instant now) {
  if (message.is_request()) return on_request(message, path, now);
  Exchange* exchange = nullptr;
  if (const auto ours = exchanges_.find(message.receiver); ours != exchanges_.end()) {
    exchange = &ours->second;
  } else if (message.receiver == proto::CommId::kNone && message.kind == CmKind::kRej) {
    // It gave up before it heard our name for the connection.
    const auto theirs = by_peers_id_.find(peer_key(path, message.sender));
    if (theirs != by_peers_id_.end()) exchange = theirs->second;
  }
  const bool from_peer = exchange != nullptr && may_speak_for(path, exchange->path) &&
                         (exchange->peers_id == message.sender || exchange->state == kRequestSent);
  if (!from_peer) answer_for_nobody(message, path);
  if (!from_peer || !on_message(*exchange, message, now)) host_.on_unexpected(message);
}

void Protocol::on_deadline(Exchange& exchange, Instant now) {
  if (exchange.state == kTimeWait) {
    if (exchange.passive) by_peers_id_.erase(peer_key(exchange.path, exchange.peers_id));
    return move_on(exchange, kClosed, Notice::kTimeWaitOver, exchange.last_sent, now);
  }
  if (exchange.retries_left > 0) {
    --exchange.retries_left;
    exchange.acknowledged = false;
    set_deadline(exchange, now + time_to_answer(exchange));
    if (exchange.state == kRequestSent) host_.look_for_listener(exchange, is_last_try(exchange));
    return send(exchange, awaiting_answer(exchange));
  }
  give_up(exchange, Notice::kTimedOut, now);
}

void Protocol::give_up(Exchange& exchange, Notice notice, Instant now) {
  const bool leaving = exchange.state == kDisconnectSent;
  const CmMessage unanswered = exchange.last_sent;
  if (!leaving && !exchange.is_lookup() && notice == Notice::kTimedOut)
    send(exchange, rejection(exchange, CmReason::kTimeout));
  move_on(exchange, kTimeWait, leaving ? Notice::kUnansweredDisconnect : notice, unanswered, now);
}

// A router need not quote enough of a packet to tell whose it was, so it counts for all that wait on that address.
// A closed port is answered as that host's card would answer: nobody listens.
void Protocol::on_icmp_error(const link::IcmpError& error, Instant now) {
  if (error.kind == link::IcmpError::Kind::kTooBig) return;  // No MAD is.
  std::vector<proto::CommId> affected;
  for (const auto& [deadline, id] : deadlines_) {
    const Exchange& exchange = exchanges_.at(id);
    const bool is_closed = error.kind == link::IcmpError::Kind::kPortClosed;
    if ((exchange.state == kRequestSent || (exchange.state == kDisconnectSent && is_closed)) && !exchange.is_pausing &&
        !exchange.acknowledged && exchange.path.route.on_wire &&
        exchange.path.route.header.destination == error.destination)
      affected.push_back(id);
  }
  for (const proto::CommId id : affected) {
    Exchange& exchange = exchanges_.at(id);
    exchange.icmp_error = error;
    if (error.kind != link::IcmpError::Kind::kPortClosed) {
      give_up(exchange, Notice::kNoRoute, now);
    } else if (const auto answer = proto::answer_for_nobody(awaiting_answer(exchange))) {
      on_message(exchange, *answer, now);
    }
  }
}

void Protocol::run_timers(Instant now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now)
    on_deadline(exchanges_.at(deadlines_.begin()->second), now);
  for (auto first = finished_until_.begin(); first != finished_until_.end() && first->first <= now;
       first = finished_until_.erase(first))
    finished_.erase(first->second);
}

}  // namespace uroce::cm
