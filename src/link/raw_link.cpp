#include "link/raw_link.h"

#include <linux/filter.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>

#include "base/linux_abi.h"
#include "diag/explain.h"
#include "link/socket_address.h"
#include "proto/packet.h"

namespace uroce::link {
namespace {}  // namespace

// The kernel has taken any tag out by now. Untagged IP is for the UDP sockets.
void RawLink::keep_only(std::span<const QpBlock> blocks) const {
  constexpr uint32_t kTopByteOfQpn = ETH_HLEN + proto::kDestinationAt;
  // clang-format off
  std::vector<sock_filter> code({
      BPF_STMT(BPF_LD | BPF_H | BPF_ABS, 12),
      BPF_STMT(BPF_LDX | BPF_IMM, 40),
      BPF_JUMP(BPF_JMP | BPF_JEQ, proto::kRoceV1Ethertype, 7, 0),
      BPF_STMT(BPF_LDX | BPF_IMM, 48),
      BPF_JUMP(BPF_JMP | BPF_JEQ, ETH_P_IPV6, 2, 0),
      BPF_STMT(BPF_LDX | BPF_IMM, 28),
      BPF_JUMP(BPF_JMP | BPF_JEQ, ETH_P_IP, 0, 2),
      BPF_STMT(BPF_LD | BPF_B | BPF_ABS, static_cast<uint32_t>(SKF_AD_OFF + SKF_AD_VLAN_TAG_PRESENT)),
      BPF_JUMP(BPF_JMP | BPF_JEQ, 0, 0, 1),
      BPF_STMT(BPF_RET, 0),
      BPF_STMT(BPF_LD | BPF_H | BPF_IND, kTopByteOfQpn),
      BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, kQpBlockShift - 8),
  });
  // clang-format on
  for (const QpBlock block : blocks) {
    code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ, static_cast<uint32_t>(block), 0, 1));
    code.push_back(BPF_STMT(BPF_RET, UINT32_MAX));
  }
  code.push_back(BPF_STMT(BPF_RET, 0));
  const sock_fprog program{static_cast<uint16_t>(code.size()), code.data()};
  checked(setsockopt(socket_.get(), SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program),
          "attaching a packet filter");
}

RawLink::RawLink(unsigned interface, std::span<const QpBlock> blocks, bool with_vlan)
    : socket_(::socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)), interface_(interface) {
  if (!socket_)
    refuse(rule::kWireRawFrames, "RoCE v1 and VLAN GIDs need a packet socket: {}",
           std::generic_category().message(errno));
  keep_only(blocks);
  set_option(socket_, SOL_PACKET, PACKET_AUXDATA);
  set_option(socket_, SOL_PACKET, PACKET_IGNORE_OUTGOING);
  set_option(socket_, SOL_SOCKET, SO_RCVBUF, kSocketBufferBytes);
  set_option(socket_, SOL_SOCKET, SO_SNDBUF, kSocketBufferBytes);
  // Only a socket for all protocols is told of tags, and it slows the interface's other traffic.
  const sockaddr_ll address{AF_PACKET, htons(with_vlan ? ETH_P_ALL : proto::kRoceV1Ethertype),
                            static_cast<int>(interface)};
  checked(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "binding a packet socket");
}

void RawLink::send(const proto::LinkHeader& link, const proto::Envelope& envelope,
                   std::span<std::byte> packet) const noexcept {
  std::array<std::byte, proto::kMostFrameHeaderBytes> header;
  const size_t header_bytes = proto::write_frame_header(link, envelope, packet.size(), header.data()) - header.data();
  std::array parts{iovec{header.data(), header_bytes}, iovec{packet.data(), packet.size()}};
  sockaddr_ll to{AF_PACKET, 0, static_cast<int>(interface_)};
  std::memcpy(&to.sll_protocol, &header[2 * ETH_ALEN], sizeof to.sll_protocol);
  const msghdr message{&to, sizeof to, parts.data(), parts.size(), nullptr, 0, 0};
  syscall(SYS_sendmsg, socket_.get(), &message, MSG_DONTWAIT);
}

// All are read before any is answered. A responder counts the READs of one turn as being in flight together, and an
// answer would let the next one in.
size_t RawLink::receive(const ArrivalHandler& handle) {
  std::array<mmsghdr, kFramesPerTurn> messages{};
  for (size_t index = 0; index < messages.size(); ++index) {
    Slot& slot = slots_[index];
    slot.data = {slot.bytes.data(), slot.bytes.size()};
    messages.at(index).msg_hdr = {&slot.from,          sizeof slot.from,    &slot.data, 1,
                                  slot.control.data(), slot.control.size(), 0};
  }
  const auto count = static_cast<size_t>(
      std::max(syscall(SYS_recvmmsg, socket_.get(), messages.data(), messages.size(), MSG_DONTWAIT, nullptr), 0L));
  for (size_t index = 0; index < count; ++index) {
    Slot& slot = slots_[index];
    if (slot.from.sll_pkttype == PACKET_OUTGOING) continue;  // Before Linux 4.20, they cannot be turned off.
    tpacket_auxdata details{};
    std::memcpy(&details, CMSG_DATA(reinterpret_cast<cmsghdr*>(slot.control.data())), sizeof details);
    if (const auto frame = proto::parse_frame(std::span{slot.bytes}.first(messages.at(index).msg_len))) {
      Arrival arrival{frame->envelope, frame->packet, details.tp_vlan_tci, true, frame->link.source};
      arrival.is_congested = is_marked_congested(frame->envelope.header);
      handle(arrival);
    }
  }
  return count;
}

}  // namespace uroce::link
