#include "link/icmp.h"

#include <fmt/format.h>
#include <linux/errqueue.h>
#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>

#include "base/error_names.h"
#include "link/socket_address.h"

namespace uroce::link {
namespace {

IcmpError::Kind kind_of(const sock_extended_err& error) {
  using enum IcmpError::Kind;
  if ((error.ee_origin == SO_EE_ORIGIN_ICMP && error.ee_type == ICMP_TIME_EXCEEDED) ||
      (error.ee_origin == SO_EE_ORIGIN_ICMP6 && error.ee_type == ICMP6_TIME_EXCEEDED))
    return kTimeExceeded;
  if (error.ee_errno == EMSGSIZE) return kTooBig;
  return error.ee_errno == ECONNREFUSED ? kPortClosed : kNoRoute;
}

}  // namespace

std::string IcmpError::text() const {
  const std::string who = reporter ? reporter->text() : "this host";
  switch (kind) {
    case Kind::kPortClosed:
      return fmt::format(
          "{} says that UDP port 4791 is closed, so nothing there takes RoCE on that address; uroce "
          "needs --netdev for that",
          who);
    case Kind::kTimeExceeded:
      return fmt::format("{} says that the hop limit ran out, so the routes may form a loop", who);
    case Kind::kTooBig:
      return fmt::format("{} says that the path takes packets of at most {} bytes, so path_mtu is too large", who, mtu);
    case Kind::kNoRoute: break;
  }
  return fmt::format("{} says that it cannot reach {}: {}", who, destination.text(), errno_text(error));
}

// They count against the receive buffer, which such a socket needs for nothing else.
void keep_icmp_errors(const Fd& socket) {
  set_option(socket, SOL_SOCKET, SO_RCVBUF, 16 << 10);
  set_option(socket, IPPROTO_IP, IP_RECVERR);
  set_option(socket, IPPROTO_IPV6, IPV6_RECVERR);
}

std::optional<IcmpError> take_icmp_error(const Fd& socket) {
  struct Report {
    sock_extended_err error;
    SocketAddress reporter;
  };
  SocketAddress destination;
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(Report))> control{};
  msghdr message{destination.get(), sizeof destination, nullptr, 0, control.data(), control.size(), 0};
  if (recvmsg(socket.get(), &message, MSG_ERRQUEUE | MSG_DONTWAIT) < 0) {
    int pending = 0;  // One that found no room in the queue is left here, and would be reported for ever.
    socklen_t size = sizeof pending;
    getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &pending, &size);
    return std::nullopt;
  }
  Report report{};
  std::memcpy(&report, CMSG_DATA(reinterpret_cast<cmsghdr*>(control.data())), sizeof report);
  return IcmpError{kind_of(report.error), gid_of(destination.get()).value_or(proto::Gid{}),
                   gid_of(report.reporter.get()), static_cast<int>(report.error.ee_errno), report.error.ee_info};
}

}  // namespace uroce::link
