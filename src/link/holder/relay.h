// The holder's part in QP1. No packet filter can tell which process a message is for, so they all come here.
#pragma once

#include <span>

#include "cm/qp1/qp1.h"
#include "link/arrival.h"
#include "link/udp_sender.h"
#include "proto/icrc.h"

namespace uroce::link {

class Relay {
 public:
  const Fd& readiness() const { return mailroom_.readiness(); }

  // Sends the wills of those who have died.
  void serve() {
    mailroom_.serve([this](cm::Letter& will) { send(will.envelope.header, will.interface, will.bytes); });
  }

  // `neighbours` are the processes on the address. They get what is for none of them in particular, and count it.
  void pass_on(Arrival& arrival, unsigned interface, std::span<const Slot> neighbours) {
    if (arrival.packet.size() < proto::kBthBytes + proto::kIcrcBytes) return;
    const auto packet = proto::parse(arrival.packet.first(arrival.packet.size() - proto::kIcrcBytes));
    if (!packet || packet->destination != proto::kQp1) return;
    const std::span bytes = arrival.packet.first(std::min(arrival.packet.size(), proto::kMadPacketBytes));
    cm::Letter letter{
        cm::Letter::Kind::kFromWire, {}, interface, arrival.envelope, static_cast<uint32_t>(bytes.size())};
    std::ranges::copy(bytes, letter.bytes.begin());

    const auto message =
        proto::is_sealed_with_some_id(arrival.envelope, arrival.packet) ? parse_cm(*packet) : std::nullopt;
    const Slot addressee = message ? cm::addressee_of(*message, ports_) : Slot::kNone;
    // A listener that has not asked for this address stays closed to other hosts.
    const bool open = std::ranges::find(neighbours, addressee) != neighbours.end() || is_from_this_host(arrival);
    if (addressee != Slot::kNone && open && mailroom_.post(addressee, letter)) return;
    if (const auto answer = message ? answer_for_nobody(*message) : std::nullopt) {
      const proto::NetworkHeader& header = arrival.envelope.header;
      return send(as_sent({header.destination, header.source}), interface, encode(*answer, next_psn_ = next_psn_ + 1));
    }
    for (const Slot slot : neighbours) mailroom_.post(slot, letter);
  }

 private:
  static bool is_from_this_host(const Arrival& arrival) {
    const proto::NetworkHeader& header = arrival.envelope.header;
    return header.source == header.destination || (header.source.is_ipv4() && header.source.ipv4()[0] == 127);
  }

  void send(const proto::NetworkHeader& header, unsigned interface, std::span<const std::byte> packet) {
    UdpSender& sender = senders_.try_emplace(interface, interface, false).first->second;
    const std::span room = sender.reserve(packet.size());
    std::ranges::copy(packet, room.begin());
    sender.commit(header, proto::kQp1.slot(), room);
    sender.flush();
  }

  cm::Mailroom mailroom_{Slot::kNone};
  cm::CmPorts ports_{Slot::kNone};
  std::map<unsigned, UdpSender> senders_;
  Psn next_psn_{0};
};

}  // namespace uroce::link
