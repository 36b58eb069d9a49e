// What the kernel knows of a network interface, its routes and its neighbours.
#pragma once

#include <string>
#include <vector>

#include "base/system.h"
#include "proto/frame.h"

namespace uroce::link {

struct Interface {
  unsigned index = 0;  // 0 if there is none of that name.
  bool up = false;
  uint32_t mtu = 0;
  proto::Mac mac{};
  std::vector<proto::Gid> addresses;
};

Interface read_interface(const std::string& name);

// Of any interface of this network namespace.
bool is_own_address(const proto::Gid& address);

// Becomes readable when a link or an address changes. The contents say nothing that read_interface does not.
Fd watch_interfaces();
void discard_pending(const Fd& socket);

// Each refuses with an explanation.
proto::Gid source_towards(const proto::Gid& destination, unsigned interface);
void check_route(const proto::Gid& source, const proto::Gid& destination, unsigned interface);
proto::Mac find_neighbour(const proto::NetworkHeader& header, unsigned interface);

}  // namespace uroce::link
