// What uroce-port-holder does: see link/port_lease.h.
#pragma once

#include <poll.h>

#include <list>
#include <map>

#include "link/holder/group.h"
#include "shm/local_socket.h"

namespace uroce::link {

class Holder {
 public:
  bool has_clients() const { return !clients_.empty(); }

  // False if nothing came within that time, which is -1 for ever.
  bool serve(const Fd& listener, int milliseconds) {
    std::vector<pollfd> watched{{listener.get(), POLLIN, 0}, {relay_.readiness().get(), POLLIN, 0}};
    for (const auto& [key, group] : groups_) watched.push_back({group.own_socket().get(), POLLIN, 0});
    for (const Fd& client : clients_) watched.push_back({client.get(), POLLIN, 0});
    if (poll(watched.data(), watched.size(), milliseconds) == 0) return false;
    auto state = watched.begin() + 1;
    if (state->revents != 0) relay_.serve();
    for (auto& [key, group] : groups_) {
      if ((++state)->revents != 0) group.relay_from(receiver_, relay_);
    }
    clients_.remove_if([&](const Fd& client) { return (++state)->revents != 0 && !answer(client); });
    if (watched[0].revents == 0) return true;
    const LeaseReply welcome{};
    if (Fd client = shm::accept_own_user(listener); client && shm::send_message(client, shm::bytes_of(welcome)))
      clients_.push_back(std::move(client));
    return true;
  }

 private:
  // False once the client is gone.
  bool answer(const Fd& client) {
    LeaseRequest request{};
    if (!shm::receive_message(client, shm::bytes_of(request))) {
      for (auto group = groups_.begin(); group != groups_.end();)
        group = group->second.take_back(client.get()) ? groups_.erase(group) : std::next(group);
      return false;
    }
    std::vector<int> files;
    LeaseReply reply{};
    try {
      const std::pair key{request.address.bytes, request.address.is_link_local() ? request.interface : 0};
      Group& group = groups_.try_emplace(key, request).first->second;
      files.push_back(group.lend(client.get(), static_cast<QpBlock>(request.block)).get());
      reply.is_relayed = group.is_steered() ? 0 : 1;
    } catch (const std::system_error& failure) {
      reply.error = failure.code().value();
    }
    shm::send_message(client, shm::bytes_of(std::as_const(reply)), files);
    return true;
  }

  Relay relay_;
  UdpReceiver receiver_;
  std::list<Fd> clients_;
  std::map<std::pair<std::array<uint8_t, 16>, uint32_t>, Group> groups_;
};

}  // namespace uroce::link
