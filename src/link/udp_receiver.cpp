#include "link/udp_receiver.h"

#include <linux/sock_diag.h>

#include "base/linux_abi.h"

namespace uroce::link {
namespace {

template <class T>
T value_of(const cmsghdr* control) {
  T value{};
  std::memcpy(&value, CMSG_DATA(control), sizeof value);
  return value;
}

// Returns the size of a merged datagram's packets, or 0.
size_t read_controls(msghdr& message, proto::NetworkHeader& header) {
  size_t segment_bytes = 0;
  for (cmsghdr* control = CMSG_FIRSTHDR(&message); control != nullptr; control = CMSG_NXTHDR(&message, control)) {
    const auto is = [&](int level, int type) { return control->cmsg_level == level && control->cmsg_type == type; };
    if (is(IPPROTO_UDP, UDP_GRO)) segment_bytes = value_of<int>(control);
    if (is(IPPROTO_IP, IP_TOS)) header.traffic_class = value_of<uint8_t>(control);
    if (is(IPPROTO_IP, IP_TTL) || is(IPPROTO_IPV6, IPV6_HOPLIMIT)) header.hop_limit = value_of<int>(control);
    if (is(IPPROTO_IPV6, kIpv6FlowInfo)) {
      const uint32_t flow = ntohl(value_of<uint32_t>(control));
      header.traffic_class = flow >> 20;
      header.flow_label = flow & 0xf'ffff;
    }
  }
  return segment_bytes;
}

// A reply, and the ACK of what it answers. A card would have shown the ACK's completion first.
bool is_reply_with_ack(std::span<const std::byte> train, size_t segment_bytes) {
  const auto info_at = [&](size_t offset) { return proto::kPackets[static_cast<uint8_t>(train[offset])]; };
  return segment_bytes != 0 && train.size() > segment_bytes && train.size() <= 2 * segment_bytes &&
         info_at(0).is_request() && info_at(segment_bytes).kind == proto::Kind::kAck;
}

bool is_filling_up(const Fd& socket) {
  std::array<uint32_t, SK_MEMINFO_VARS> memory{};
  socklen_t size = sizeof memory;
  getsockopt(socket.get(), SOL_SOCKET, SO_MEMINFO, memory.data(), &size);
  return memory[SK_MEMINFO_RMEM_ALLOC] > memory[SK_MEMINFO_RCVBUF] / 3 * 2;
}

}  // namespace

UdpReceiver::UdpReceiver() {
  for (size_t index = 0; index < kBatch; ++index) reset(index);
}

void UdpReceiver::reset(size_t index) {
  Slot& slot = slots_[index];
  slot.data = {buffers_.data() + index * kDatagramBytes, kDatagramBytes};
  messages_[index].msg_hdr = {slot.source.get(),   sizeof slot.source,  &slot.data, 1,
                              slot.control.data(), slot.control.size(), 0};
}

size_t UdpReceiver::read(const Fd& socket) {
  if (streaming_)
    return std::max(syscall(SYS_recvmmsg, socket.get(), messages_.data(), kBatch, MSG_DONTWAIT, nullptr), 0L);
  const long size = syscall(SYS_recvmsg, socket.get(), &messages_[0].msg_hdr, MSG_DONTWAIT);
  messages_[0].msg_len = size;
  return size < 0 ? 0 : 1;
}

size_t UdpReceiver::receive(const Fd& socket, const proto::Gid& address, uint32_t longest_run,
                            const ArrivalHandler& handle) {
  const size_t count = read(socket);
  streaming_ = count != 0;
  const bool is_filling = count == kBatch && is_filling_up(socket);
  size_t packets = 0;
  for (size_t index = 0; index < count; ++index) {
    const Slot& slot = slots_[index];
    Arrival train{{{gid_of(slot.source.get()).value_or(proto::Gid{}), address}, slot.source.port(), 0},
                  {static_cast<std::byte*>(slot.data.iov_base), messages_[index].msg_len}};
    const size_t segment_bytes = read_controls(messages_[index].msg_hdr, train.envelope.header);
    train.is_congested = is_filling || is_marked_congested(train.envelope.header);
    if (is_reply_with_ack(train.packet, segment_bytes)) {
      Arrival ack = train;
      ack.packet = train.packet.subspan(segment_bytes);
      ack.envelope.ip_id = 1;
      handle(ack);
      ++packets;
      train.packet = train.packet.first(segment_bytes);
    }
    packets += for_each_run(train, segment_bytes == 0 ? train.packet.size() : segment_bytes, longest_run, handle);
    reset(index);
  }
  return packets;
}

}  // namespace uroce::link
