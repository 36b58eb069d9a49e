#include "direct/datagrams.h"

#include "direct/arrival.h"
#include "wire/timers.h"

namespace uroce::direct {
namespace {

constexpr uint32_t kUseOwnQkey = 1U << 31;

// On RoCE, ConnectX reports the kind of network header in wc.sl, and UCX depends on it.
constexpr uint8_t kOverIpv6 = 1;
constexpr uint8_t kOverIpv4 = 2;

}  // namespace

[[gnu::noinline]] Step Datagrams::attempt(nic::SendEntry& entry) noexcept {
  if (const uint32_t mtu = wire::mtu_bytes(qp_.attr.path_mtu); entry.length > mtu) [[unlikely]]
    return Step::failure(IBV_WC_LOC_LEN_ERR,
                         reject(rule::kDatagramLength, "the message is {} bytes, the MTU is {}", entry.length, mtu));
  nic::Pieces pieces;
  if (const Status status = nic::gather(nic_.segment(), qp_, entry, &pieces[1]); !status.ok()) [[unlikely]]
    return Step::failure(IBV_WC_LOC_PROT_ERR, status);
  const wire::NetworkHeader& header = entry.datagram.route.header;
  auto header_bytes = wire::encode(header, wire::datagram_packet_bytes(entry.length, entry.info().immediate));
  pieces[0] = {header_bytes.data(), header_bytes.size()};
  return entry.datagram.qpn == kMulticastQpn && header.destination.is_multicast() ? send_to_group(entry, pieces)
                                                                                  : send_to_one(entry, pieces);
}

Step Datagrams::send_to_one(const nic::SendEntry& entry, const nic::Pieces& pieces) {
  const auto& [route, qpn, qkey] = entry.datagram;
  if (route.to.port == 0) {
    note_loss(leads_nowhere(route));
  } else if (const nic::Contact contact = nic_.peers().reach(qpn.slot()); contact.node != nullptr) {
    const nic::Visit visit{*contact.node, visitor_};
    if (!visit.admitted()) return Step::delayed();
    note_loss(deliver(*contact.node, qpn, route.to, entry, pieces));
  } else if (contact.pending) {
    return Step::delayed();
  } else {
    note_loss(no_process(qpn));
  }
  return Step::success();
}

Step Datagrams::send_to_group(const nic::SendEntry& entry, const nic::Pieces& pieces) {
  for (; next_slot_ < kSlotCount; ++next_slot_) {
    const auto slot = static_cast<Slot>(next_slot_);
    const nic::Contact contact = nic_.peers().reach_if_listed(slot, nic_.visitors().has_visited(slot));
    if (contact.node == nullptr) {
      if (contact.pending) return Step::delayed();
      continue;
    }
    nic::Segment& segment = contact.node->segment();
    const nic::Visit visit{*contact.node, visitor_};
    if (!visit.admitted()) return Step::delayed();
    for (const nic::MulticastGroup& group : std::span{segment.groups}.first(segment.groups_in_use)) {
      for (const QueueNumber member : group.members) {
        if (member.raw() == 0 || group.gid != entry.datagram.route.header.destination) continue;
        note_loss(deliver(*contact.node, member, segment.qps[member.index()].route.from, entry, pieces));
      }
    }
  }
  next_slot_ = 1;
  return Step::success();
}

Status Datagrams::deliver(nic::Node& node, QueueNumber qpn, Endpoint port, const nic::SendEntry& entry,
                          const nic::Pieces& pieces) {
  if (const Status status = check_arrival(node, qpn, IBV_QPT_UD, port, qp_.pkey); !status.ok()) return status;
  nic::QpContext& peer = node.segment().qps[qpn.index()];
  const uint32_t qkey = (entry.datagram.qkey & kUseOwnQkey) != 0 ? qp_.attr.qkey : entry.datagram.qkey;
  if (const Status status = nic::check_qkey(node, peer, qkey); !status.ok()) return status;

  nic::Request request{};
  request.opcode = entry.opcode;
  request.solicited = entry.has(IBV_SEND_SOLICITED);
  request.wc_flags = IBV_WC_GRH;
  request.service_level = entry.datagram.route.header.source.is_ipv4() ? kOverIpv4 : kOverIpv6;
  request.length = wire::kNetworkHeaderBytes + entry.length;
  request.immediate = entry.immediate;
  request.source_qpn = qp_.qpn;
  memory::LocalBytes data{pieces.data()};
  const nic::Reply reply = nic::respond({node, peer, node, peer.inbox, peer.pd}, visitor_, request, data);
  return reply.answer == nic::Answer::kNotReady ? reject(rule::kNoReceive, "QP {:#x} has no receive posted", qpn.raw())
                                                : reply.cause;
}

void Datagrams::note_loss(Status cause) const {
  if (!cause.ok()) [[unlikely]]
    warn(cause, "a datagram from QP {:#x} was not delivered", qp_.qpn.raw());
}

}  // namespace uroce::direct
