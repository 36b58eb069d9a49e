#include "link/udp_receiver.h"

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

size_t UdpReceiver::receive(const Fd& socket, const proto::Gid& address, const ArrivalHandler& handle) {
  const size_t count = read(socket);
  streaming_ = count != 0;
  size_t packets = 0;
  for (size_t index = 0; index < count; ++index) {
    const Slot& slot = slots_[index];
    proto::Envelope envelope{{gid_of(slot.source.get()).value_or(proto::Gid{}), address}, slot.source.port(), 0};
    std::span<const std::byte> left{static_cast<std::byte*>(slot.data.iov_base), messages_[index].msg_len};
    const size_t segment_bytes = read_controls(messages_[index].msg_hdr, envelope.header);
    do {
      const size_t size = segment_bytes == 0 ? left.size() : std::min(segment_bytes, left.size());
      Arrival arrival{envelope, left.first(size), 0, false};
      handle(arrival);
      ++packets;
      left = left.subspan(size);
      ++envelope.ip_id;  // The likeliest.
    } while (!left.empty());
    reset(index);
  }
  return packets;
}

}  // namespace uroce::link
