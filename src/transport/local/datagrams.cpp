#include "transport/local/datagrams.h"

#include "proto/packet.h"
#include "proto/timers.h"
#include "transport/local/arrival.h"

namespace uroce::local {

[[gnu::noinline]] Step Datagrams::attempt(engine::SendWqe& entry, Psn& psn) noexcept {
  if (const uint32_t mtu = proto::mtu_bytes(qp_.attr.path_mtu); entry.length > mtu) [[unlikely]]
    return Step::failure(IBV_WC_LOC_LEN_ERR,
                         reject(rule::kDatagramLength, "the message is {} bytes, the MTU is {}", entry.length, mtu));
  engine::Pieces pieces;
  if (!read_ahead_.empty()) [[unlikely]] {
    pieces[1] = {read_ahead_.front().data(), entry.length};
  } else if (const Status status = engine::gather(engine_.shared(), qp_, entry, &pieces[1]); !status.ok())
      [[unlikely]] {
    return Step::failure(IBV_WC_LOC_PROT_ERR, status);
  }
  if (qp_.unplugged.load(std::memory_order_relaxed)) [[unlikely]] {
    note_loss(own_port_is_down());
    if (!read_ahead_.empty()) read_ahead_.pop_front();
    return Step::success();
  }

  const auto& [route, qpn, qkey] = entry.datagram();
  const uint8_t opcode = engine::datagram_opcode(entry);
  auto header_bytes = proto::encode(route.header, proto::packet_bytes(proto::kPackets[opcode], entry.length));
  pieces[0] = {header_bytes.data(), header_bytes.size()};

  const bool to_group = qpn == kMulticastQpn && route.header.destination.is_multicast();
  const engine::Contact contact =
      route.is_local() && !to_group ? engine_.peers().reach(qpn.peer_id()) : engine::Contact{};
  if (contact.process == nullptr && contact.pending) return Step::delayed();
  using enum engine::DatagramWire::Choice;
  const auto choice = wire_.choose(entry.datagram(), contact.process);
  if (choice == kNotYet) return Step::delayed();
  // A group's members on this host are reached directly, and the rest by the wire.
  const Step step = to_group ? send_to_group(entry, pieces)
                             : (choice == kWire ? Step::success() : send_to_one(entry, contact, pieces));
  if (step.kind != Step::Kind::kFinished) return step;
  if (choice == kWire) {
    mem::LocalBytes data{&pieces[1]};
    wire_.send(qp_, entry, psn, data);
  }
  psn = psn + 1;
  if (!read_ahead_.empty()) [[unlikely]]
    read_ahead_.pop_front();
  return step;
}

// Stops at a request that will fail in its turn.
[[gnu::noinline]] void Datagrams::read_ahead(engine::SendQueue& queue) noexcept {
  while (read_ahead_.size() < queue.unfinished()) {
    engine::SendWqe& entry = queue.behind_front(read_ahead_.size());
    engine::Pieces pieces;
    if (entry.info().is_local() || entry.length > proto::mtu_bytes(qp_.attr.path_mtu) ||
        !engine::gather(engine_.shared(), qp_, entry, pieces.data()).ok())
      return;
    mem::LocalBytes{pieces.data()}.copy_out(read_ahead_.emplace_back(entry.length).data(), entry.length);
  }
}

Step Datagrams::send_to_one(const engine::SendWqe& entry, engine::Contact contact, const engine::Pieces& pieces) {
  const auto& [route, qpn, qkey] = entry.datagram();
  if (contact.process == nullptr) {
    note_loss(route.is_local() ? no_process(qpn) : leads_nowhere(route));
    return Step::success();
  }
  const engine::EpochGuard visit{*contact.process, initiator_};
  if (!visit.admitted()) return Step::delayed();
  note_loss(deliver(*contact.process, qpn, route.to, entry, pieces));
  return Step::success();
}

Step Datagrams::send_to_group(const engine::SendWqe& entry, const engine::Pieces& pieces) {
  for (; next_peer_id_ < kPeerIdCount; ++next_peer_id_) {
    const auto peer_id = static_cast<PeerId>(next_peer_id_);
    const engine::Contact contact = engine_.peers().reach_if_listed(peer_id, engine_.initiators().has_visited(peer_id));
    if (contact.process == nullptr) {
      if (contact.pending) return Step::delayed();
      continue;
    }
    engine::SharedMemory& shared = contact.process->shared();
    const engine::EpochGuard visit{*contact.process, initiator_};
    if (!visit.admitted()) return Step::delayed();
    for (const engine::MulticastGroup& group : std::span{shared.groups}.first(shared.groups_in_use)) {
      if (group.gid != entry.datagram().route.header.destination) continue;
      for (const QueueNumber member : group.members) {
        if (member.raw() == 0 || group.gid != entry.datagram().route.header.destination) continue;  // It may be reused.
        note_loss(deliver(*contact.process, member, shared.qps[member.index()].route.from, entry, pieces));
      }
    }
  }
  next_peer_id_ = 1;
  return Step::success();
}

Status Datagrams::deliver(engine::Process& process, QueueNumber qpn, Endpoint port, const engine::SendWqe& entry,
                          const engine::Pieces& pieces) {
  if (const Status status = engine::check_arrival(process, qpn, IBV_QPT_UD, port, qp_.pkey); !status.ok())
    return status;
  const engine::Datagram datagram{engine::qkey_to_send(qp_, entry),
                                  qp_.qpn,
                                  entry.opcode,
                                  entry.has(IBV_SEND_SOLICITED),
                                  entry.immediate,
                                  entry.length,
                                  entry.datagram().route.by_lid,
                                  entry.datagram().route.service_level};
  mem::LocalBytes data{pieces.data()};
  const Status status = engine::place_datagram(process, process.shared().qps[qpn.index()], initiator_, datagram,
                                               entry.datagram().route.header, data);
  return status.ok() || process.alive() ? status : no_process(qpn, true);
}

void Datagrams::note_loss(Status cause) const {
  if (!cause.ok()) [[unlikely]]
    warn(cause, "a datagram from QP {:#x} was not delivered", qp_.qpn.raw());
}

}  // namespace uroce::local
