// The holder's part in QP1. No packet filter can tell which process a message is for, so they all come here.
// So do SRD's packets for a process that is not there.
#pragma once

#include <span>

#include "cm/qp1/qp1.h"
#include "link/arrival.h"
#include "link/udp_sender.h"
#include "proto/efa_status.h"
#include "proto/icrc.h"

namespace uroce::link {

class Relay {
 public:
  const Fd& readiness() const { return relay_.readiness(); }

  // Sends the MADs that dead processes left to be sent.
  void serve() {
    relay_.serve([this](cm::LocalMad& mad_at_death, OtherUser /*sender*/) {
      send(mad_at_death.envelope.header, mad_at_death.interface, mad_at_death.bytes);
    });
  }

  // `neighbours` are the processes on the address. They get what is for none of them in particular, and count it.
  void pass_on(Arrival& arrival, unsigned interface, std::span<const PeerId> neighbours) {
    if (arrival.packet.size() < proto::kBthBytes + proto::kIcrcBytes) return;
    const auto packet = proto::parse(arrival.packet.first(arrival.packet.size() - proto::kIcrcBytes));
    if (packet && proto::service_of(packet->opcode) == proto::Service::kSrd)
      return refuse_srd(arrival, interface, *packet);
    if (!packet || packet->destination != proto::kQp1) return;
    const std::span bytes = arrival.packet.first(std::min(arrival.packet.size(), proto::kMadPacketBytes));
    cm::LocalMad local_mad{
        cm::LocalMad::Kind::kFromWire, {}, interface, arrival.envelope, static_cast<uint32_t>(bytes.size())};
    std::ranges::copy(bytes, local_mad.bytes.begin());

    const auto message =
        proto::is_sealed_with_some_id(arrival.envelope, arrival.packet) ? parse_cm(*packet) : std::nullopt;
    const PeerId addressee = message ? cm::addressee_of(*message, ports_) : PeerId::kNone;
    // A listener that has not asked for this address stays closed to other hosts.
    const bool open = std::ranges::find(neighbours, addressee) != neighbours.end() || is_from_this_host(arrival);
    if (addressee != PeerId::kNone && open && relay_.post(addressee, local_mad)) return;
    if (const auto answer = message ? answer_for_nobody(*message) : std::nullopt) {
      const proto::NetworkHeader& header = arrival.envelope.header;
      return send(as_sent({header.destination, header.source}), interface, encode(*answer, next_psn_ = next_psn_ + 1));
    }
    for (const PeerId peer_id : neighbours) relay_.post(peer_id, local_mad);
  }

 private:
  static bool is_from_this_host(const Arrival& arrival) {
    const proto::NetworkHeader& header = arrival.envelope.header;
    return header.source == header.destination || (header.source.is_ipv4() && header.source.ipv4()[0] == 127);
  }

  // As an EFA answers for a QP that is not there.
  void refuse_srd(Arrival& arrival, unsigned interface, const proto::Packet& packet) {
    if (!packet.info().is_request() || !packet.ack_request ||
        !proto::is_sealed_with_some_id(arrival.envelope, arrival.packet))
      return;
    std::array<std::byte, proto::packet_bytes(proto::kPackets[proto::kSrdAckOpcode], 0)> ack{};
    proto::encode(proto::srd_ack_for(packet, proto::EfaStatus::kRemoteBadQp, 0), 0, ack.data());
    const proto::NetworkHeader& header = arrival.envelope.header;
    send(as_sent({header.destination, header.source}), interface, ack);
  }

  void send(const proto::NetworkHeader& header, unsigned interface, std::span<const std::byte> packet) {
    UdpSender& sender = senders_.try_emplace(interface, interface, false).first->second;
    const std::span room = sender.reserve(packet.size());
    std::ranges::copy(packet, room.begin());
    sender.commit(header, QpBlock::kOfQp1, room);
    sender.flush();
  }

  cm::MadRelay relay_{PeerId::kNone};
  cm::CmPorts ports_{PeerId::kNone};
  std::map<unsigned, UdpSender> senders_;
  Psn next_psn_{0};
};

}  // namespace uroce::link
