#include "transport/local/datagrams.h"

#include "engine/multicast.h"
#include "proto/packet.h"
#include "proto/timers.h"
#include "transport/local/arrival.h"

namespace uroce::local {

[[gnu::flatten, gnu::noinline]] Step Datagrams::attempt(engine::SendWqe& wqe, Psn& psn,
                                                        engine::EpochGuard& epoch) noexcept {
  if (const uint32_t mtu = proto::mtu_bytes(qp_.attr.path_mtu); wqe.length > mtu) [[unlikely]]
    return Step::failure(
        IBV_WC_LOC_LEN_ERR,
        reject(rule::kDatagramLength, "the message is {} bytes, the port's active_mtu is {}", wqe.length, mtu));
  engine::Pieces pieces;
  if (!read_ahead_.empty()) [[unlikely]] {
    pieces[1] = {read_ahead_.front().data(), wqe.length};
  } else if (const Status status = engine::gather(own_, qp_, wqe, &pieces[1]); !status.ok()) [[unlikely]] {
    return Step::failure(IBV_WC_LOC_PROT_ERR, status);
  }
  if (qp_.unplugged.load(std::memory_order_relaxed)) [[unlikely]] {
    if (!read_ahead_.empty()) read_ahead_.pop_front();
    return lost(own_port_is_down());
  }

  const auto& [route, qpn, qkey, ah_number, stream, dc_key] = wqe.datagram();
  auto header_bytes =
      proto::encode(route.header, proto::packet_bytes(proto::kPackets[engine::datagram_opcode(wqe)], wqe.length));
  pieces[0] = {header_bytes.data(), header_bytes.size()};

  const bool to_group = qpn == kMulticastQpn && route.header.destination.is_multicast();
  const engine::Contact contact = route.is_local() && !to_group && !wire_.is_other_users(qpn.peer_id())
                                      ? engine_.peers().reach(qpn.peer_id())
                                      : engine::Contact{};
  if (contact.process == nullptr && contact.pending) return Step::delayed();
  using enum engine::DatagramWire::Choice;
  const auto choice = wire_.choose(qp_, wqe.datagram(), contact.process);
  if (choice == kNotYet) return Step::delayed();
  // A group's members on this host are reached directly, and the rest by the wire.
  const Step step = to_group ? send_to_group(wqe, pieces)
                             : (choice == kWire ? Step::success() : send_to_one(wqe, contact, pieces, epoch));
  if (step.kind != Step::Kind::kFinished || step.status != IBV_WC_SUCCESS) return step;
  if (choice == kWire) {
    mem::LocalBytes data = engine::bytes_of(wqe, &pieces[1]);
    wire_.send(qp_, wqe, psn, data);
    if (data.is_gone()) return Step::failure(IBV_WC_LOC_PROT_ERR, engine::local_memory_gone());
  }
  psn = psn + 1;
  if (!read_ahead_.empty()) [[unlikely]]
    read_ahead_.pop_front();
  return step;
}

// Stops at a request that will fail in its turn.
[[gnu::noinline]] void Datagrams::read_ahead(engine::SendQueue& queue) noexcept {
  while (read_ahead_.size() < queue.unfinished()) {
    engine::SendWqe& wqe = queue.behind_front(read_ahead_.size());
    engine::Pieces pieces;
    if (wqe.info().is_local() || wqe.length > proto::mtu_bytes(qp_.attr.path_mtu) ||
        !engine::gather(own_, qp_, wqe, pieces.data()).ok())
      return;
    mem::LocalBytes data = engine::bytes_of(wqe, pieces.data());
    data.copy_out(read_ahead_.emplace_back(wqe.length).data(), wqe.length);
    if (data.is_gone()) return read_ahead_.pop_back();
  }
}

Step Datagrams::send_to_one(const engine::SendWqe& wqe, engine::Contact contact, const engine::Pieces& pieces,
                            engine::EpochGuard& epoch) {
  const auto& [route, qpn, qkey, ah_number, stream, dc_key] = wqe.datagram();
  if (contact.process == nullptr) return lost(route.is_local() ? no_process(qpn, contact) : leads_nowhere(route));
  engine::Initiator& initiator = contact.process->initiator(own_.shard());
  const QpId target = qp_id(route.to.device, qpn);
  return epoch.enter(initiator, target) ? deliver(initiator, target, route.to, wqe, pieces) : Step::delayed();
}

[[gnu::noinline]] Step Datagrams::send_to_group(const engine::SendWqe& wqe, const engine::Pieces& pieces) {
  for (; next_peer_id_ < kPeerIdCount; ++next_peer_id_, members_reached_ = 0) {
    std::atomic<uint64_t>& takers = engine_.header().multicast_peers[next_peer_id_ / 64];
    const uint64_t bit = uint64_t{1} << next_peer_id_ % 64;
    if ((takers & bit) == 0) continue;
    const auto reach = [&] { return engine_.peers().reach(static_cast<PeerId>(next_peer_id_)); };
    const engine::Contact contact = reach();
    if (contact.process != nullptr) {
      if (const Step step = send_to_members(*contact.process, wqe, pieces);
          step.kind != Step::Kind::kFinished || step.status != IBV_WC_SUCCESS)
        return step;
    } else if (contact.pending) {
      return Step::delayed();
    } else if (contact.error == 0) {
      takers &= ~bit;
      if (const engine::Contact successor = reach(); successor.pending || successor.process != nullptr) takers |= bit;
    }
  }
  next_peer_id_ = 1;
  return Step::success();
}

Step Datagrams::send_to_members(engine::Process& process, const engine::SendWqe& wqe, const engine::Pieces& pieces) {
  const proto::Gid& group = wqe.datagram().route.header.destination;
  engine::Initiator& initiator = process.initiator(own_.shard());
  Step step = Step::success();
  size_t members = 0;
  engine::for_each_attachment(process, &group, [&](const engine::Attachment& member) {
    if (member.group != group || step.kind != Step::Kind::kFinished || step.status != IBV_WC_SUCCESS ||
        members++ < members_reached_)
      return;
    engine::EpochGuard epoch;
    if (!epoch.enter(initiator, member.qp)) {
      step = Step::delayed();
    } else if (member.is_current()) {
      step = deliver(initiator, member.qp, std::nullopt, wqe, pieces);
    }
    if (step.kind == Step::Kind::kFinished) ++members_reached_;
  });
  return step;
}

Step Datagrams::deliver(engine::Initiator& initiator, QpId qp, std::optional<Endpoint> port, const engine::SendWqe& wqe,
                        const engine::Pieces& pieces) {
  const engine::Process& process = initiator.process();
  if (std::exchange(last_process_, process.id()) != process.id()) last_qp_ = {};
  const auto [arrival, cause] = engine::check_arrival(process, last_qp_, qp, IBV_QPT_UD, port, qp_.pkey);
  if (arrival != engine::Arrival::Kind::kArrives)
    return arrival == engine::Arrival::Kind::kDelayed ? Step::delayed() : lost(cause);
  const engine::Route& route = wqe.datagram().route;
  const engine::Datagram datagram{engine::qkey_to_send(qp_, wqe),
                                  qp_.qpn,
                                  wqe.opcode,
                                  wqe.has(IBV_SEND_SOLICITED),
                                  wqe.immediate,
                                  wqe.length,
                                  route.by_lid,
                                  route.service_level};
  mem::LocalBytes data = engine::bytes_of(wqe, pieces.data());
  const auto [syndrome, status] = engine::place_datagram(initiator, last_qp_, datagram, route.header, data);
  if (syndrome == engine::Syndrome::kBusy && has_patience_with(qp)) [[unlikely]]
    return Step::delayed();
  if (syndrome != engine::Syndrome::kBusy && awaited_ == qp) [[unlikely]]
    awaited_ = QpId::kNone;
  if (status.ok()) [[likely]]
    return Step::success();
  if (data.is_gone()) return Step::failure(IBV_WC_LOC_PROT_ERR, status);
  return lost(process.alive() ? status : no_process(qpn_of(qp), {}, true));
}

// The target may have been stopped, and must not hold up the datagrams for others.
[[gnu::cold, gnu::noinline]] bool Datagrams::has_patience_with(QpId qp) {
  constexpr std::chrono::milliseconds kPatience{200};
  if (std::exchange(awaited_, qp) != qp) awaited_until_ = Clock::now() + kPatience;
  return Clock::now() < awaited_until_;
}

[[gnu::cold, gnu::noinline]] Step Datagrams::lost(Status cause) const {
  warn(cause, "a datagram from QP {:#x} was not delivered", qp_.qpn.raw());
  return Step::success();
}

}  // namespace uroce::local
