#include "link/user_sender.h"

#include "diag/explain.h"
#include "diag/host_limits.h"
#include "link/socket_address.h"
#include "shm/users.h"

namespace uroce::link {
namespace {

bool is_closed(const Fd& socket) {
  char byte = 0;
  return syscall(SYS_recvfrom, socket.get(), &byte, 1, MSG_DONTWAIT, nullptr, nullptr) >= 0 || errno != EAGAIN;
}

}  // namespace

std::span<std::byte> UserSender::reserve(const engine::Route& route, QpBlock target, size_t bytes,
                                         bool has_icrc) noexcept {
  if (staged_for_ != Target{target, route.user} || !trains_.has_room(bytes)) flush();
  staged_for_ = {target, route.user};
  return trains_.reserve({.envelope = {route.header, 0, 0},
                          .packet_bytes = static_cast<uint16_t>(bytes),
                          .has_icrc = static_cast<uint8_t>(has_icrc),
                          .by_lid = static_cast<uint8_t>(route.by_lid),
                          .service_level = route.service_level});
}

Fd UserSender::dial() const {
  const auto [block, user] = staged_for_;
  Fd socket = shm::dial_other_user(peer_id_of(block), user);
  if (!socket && errno != ECONNREFUSED && errno != EAGAIN) {
    warn(diag::Origin::nowhere(), reject_for_host(errno, "its socket cannot be reached"),
         "packets to a process of user {} are being lost", uid_of(user));
  }
  const UserHello hello{static_cast<uint16_t>(own_), static_cast<uint16_t>(wire_shard_of(block))};
  if (!socket || !shm::send_message(socket, shm::bytes_of(hello))) return {};
  set_option(socket, SOL_SOCKET, SO_SNDBUF, kSocketBufferBytes);
  return socket;
}

// What cannot be sent counts as lost on the way.
void UserSender::send_staged() noexcept {
  const auto known = sockets_.find(staged_for_);
  const int error = known != sockets_.end() ? trains_.send_to(known->second) : EPIPE;
  if (error == EPIPE || error == ECONNRESET) {  // That user's next process may have the peer id by now.
    std::erase_if(sockets_, [](const auto& entry) { return is_closed(entry.second); });
    if (Fd socket = dial()) trains_.send_to(sockets_[staged_for_] = std::move(socket));
  }
  trains_.clear();
}

void UserSender::close_sockets_for(QpBlock target) noexcept {
  flush();
  std::erase_if(sockets_, [&](const auto& entry) { return entry.first.first == target; });
}

}  // namespace uroce::link
