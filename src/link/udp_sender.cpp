#include "link/udp_sender.h"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "base/linux_abi.h"
#include "diag/explain.h"
#include "diag/host_limits.h"
#include "proto/packet.h"

namespace uroce::link {
namespace {

constexpr size_t kMostDatagramBytes = 65'487;  // What IPv6 leaves.
constexpr uint16_t kMostSegments = 64;

}  // namespace

UdpSender::UdpSender(unsigned interface, bool segmentation_offload)
    : interface_(interface),
      offload_(segmentation_offload),
      errors_(checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1")) {}

std::span<std::byte> UdpSender::reserve(size_t bytes) noexcept {
  if (staged_ + bytes > kStagingBytes || count_ == kMostDatagrams) flush();
  return {staging_.data() + staged_, bytes};
}

void UdpSender::open_socket_for(const proto::Gid& address, QpBlock target) {
  Source& source = sources_[{target, address.bytes}];
  if (source.socket) return;
  Fd socket = bound_udp_socket({address, 0, interface_});
  set_option(socket, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
  set_option(socket, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
  set_option(socket, IPPROTO_IPV6, IPV6_AUTOFLOWLABEL, 0);
  set_option(socket, IPPROTO_IPV6, IPV6_MULTICAST_IF, static_cast<int>(interface_));
  // Members on this host are reached through shared memory.
  set_option(socket, IPPROTO_IP, IP_MULTICAST_LOOP, 0);
  set_option(socket, IPPROTO_IPV6, IPV6_MULTICAST_LOOP, 0);
  set_option(socket, SOL_SOCKET, SO_SNDBUF, kSocketBufferBytes);
  keep_icmp_errors(socket);
  // A kernel that lacks it would ignore our asking for it, and send a whole train as one packet.
  offload_ = offload_ && set_option(socket, IPPROTO_UDP, UDP_SEGMENT, 0);
  // A checksum of 0 is what cards send, but offload needs a real one.
  set_option(socket, SOL_SOCKET, SO_NO_CHECK, offload_ ? 0 : 1);
  set_option(socket, IPPROTO_UDP, UDP_NO_CHECK6_TX, offload_ ? 0 : 1);
  SocketAddress bound;
  socklen_t size = sizeof bound;
  checked(getsockname(socket.get(), bound.get(), &size), "getsockname");
  epoll_event only_errors{0, {.fd = socket.get()}};
  checked(epoll_ctl(errors_.get(), EPOLL_CTL_ADD, socket.get(), &only_errors), "epoll_ctl");
  source = {std::move(socket), bound.port()};
}

const UdpSender::Source& UdpSender::source_for(const proto::Gid& address, QpBlock target) noexcept {
  const Source& source = sources_[{target, address.bytes}];
  try {
    if (!source.socket) open_socket_for(address, target);
  } catch (const std::system_error& error) {
    warn(diag::Origin::nowhere(), reject_for_host(error), "packets from {} are being lost", address.text());
  }
  return source;
}

void UdpSender::close_sockets_for(QpBlock target) noexcept {
  flush();
  std::erase_if(sources_, [&](const auto& entry) {
    if (entry.first.first == target) epoll_ctl(errors_.get(), EPOLL_CTL_DEL, entry.second.socket.get(), nullptr);
    return entry.first.first == target;
  });
}

size_t UdpSender::queued_bytes(const proto::Gid& address, QpBlock target) noexcept {
  int bytes = 0;
  ioctl(source_for(address, target).socket.get(), SIOCOUTQ, &bytes);
  return bytes;
}

std::optional<IcmpError> UdpSender::take_error() {
  epoll_event event{};
  if (epoll_wait(errors_.get(), &event, 1, 0) != 1) return std::nullopt;
  const auto source =
      std::ranges::find(sources_, event.data.fd, [](const auto& entry) { return entry.second.socket.get(); });
  return take_icmp_error(source->second.socket);
}

// Only a datagram's last packet may be shorter than the others.
bool UdpSender::extends(const Datagram& datagram, QpBlock target, const proto::NetworkHeader& header,
                        size_t bytes) const {
  return offload_ && datagram.target == target && datagram.header == header && bytes <= datagram.segment_bytes &&
         datagram.data.iov_len == datagram.segments * datagram.segment_bytes && datagram.segments < kMostSegments &&
         datagram.data.iov_len + bytes <= kMostDatagramBytes;
}

void UdpSender::commit(const proto::NetworkHeader& header, QpBlock target, std::span<std::byte> packet,
                       bool shares_socket) noexcept {
  if (count_ == 0 || !extends(datagrams_[count_ - 1], target, header, packet.size())) {
    const Source& source = source_for(header.source, shares_socket ? QpBlock::kOfQp1 : target);
    datagrams_[count_++] = {
        &source,       target, header, {header.destination, roce_udp_port(interface_), interface_}, {packet.data(), 0},
        packet.size(), 0,      {}};
    icrc_.use(header, source.port);
  }
  Datagram& datagram = datagrams_[count_ - 1];
  icrc_.seal(datagram.segments++, packet);
  datagram.data.iov_len += packet.size();
  staged_ += packet.size();
}

proto::Envelope UdpSender::last_envelope() const {
  const Datagram& datagram = datagrams_[count_ - 1];
  return {datagram.header, datagram.source->port, static_cast<uint16_t>(datagram.segments - 1)};
}

msghdr UdpSender::describe(Datagram& datagram) {
  msghdr message{datagram.to.get(), datagram.to.size(), &datagram.data, 1, datagram.control.data(), 0, 0};
  const auto add = [&](int level, int type, auto value) {
    auto* control = reinterpret_cast<cmsghdr*>(datagram.control.data() + message.msg_controllen);
    control->cmsg_len = CMSG_LEN(sizeof value);
    control->cmsg_level = level;
    control->cmsg_type = type;
    std::memcpy(CMSG_DATA(control), &value, sizeof value);
    message.msg_controllen += CMSG_SPACE(sizeof value);
  };
  const proto::NetworkHeader& header = datagram.header;
  const bool ipv4 = datagram.to.is_ipv4();
  add(ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_TOS : IPV6_TCLASS, int{header.traffic_class});
  // Linux gives a unicast packet the hop limit of its route, whatever the program asked for.
  if (header.destination.is_multicast())
    add(ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ipv4 ? IP_TTL : IPV6_HOPLIMIT, int{header.hop_limit});
  if (!ipv4 && header.flow_label != 0) add(IPPROTO_IPV6, kIpv6FlowInfo, htonl(header.flow_label & 0xf'ffff));
  if (datagram.segments > 1) add(IPPROTO_UDP, UDP_SEGMENT, static_cast<uint16_t>(datagram.segment_bytes));
  return message;
}

void UdpSender::send_staged() noexcept {
  std::array<mmsghdr, kMostDatagrams> messages;
  for (size_t i = 0; i < count_; ++i) messages[i].msg_hdr = describe(datagrams_[i]);
  for (size_t first = 0; first < count_;) {
    const Source* source = datagrams_[first].source;
    size_t end = first + 1;
    while (end < count_ && datagrams_[end].source == source) ++end;
    const auto send = [&] {
      return syscall(SYS_sendmmsg, source->socket.get(), &messages[first], end - first, MSG_DONTWAIT);
    };
    long sent = send();
    if (sent <= 0 && errno != ENOBUFS) sent = send();  // The failure may have been an earlier packet's.
    if (sent <= 0 && source->socket) note_failure(datagrams_[first], errno);
    first += std::max(sent, 1L);
  }
  count_ = staged_ = 0;
}

// The packets count as lost on the way, and a reliable QP sends them again.
void UdpSender::note_failure(const Datagram& datagram, int error) {
  if (datagram.segments > 1 && (error == EIO || error == EINVAL || error == ENOPROTOOPT)) {
    offload_ = false;                                                  // This route cannot segment.
  } else if (error != EAGAIN && error != ENOBUFS && error != EPERM &&  // A full queue, or a firewall.
             error != ECONNREFUSED) {
    warn(diag::Origin::nowhere(), reject(rule::kWireRoute, "{}", std::generic_category().message(error)),
         "a packet to {} could not be sent", datagram.header.destination.text());
  }
}

}  // namespace uroce::link
