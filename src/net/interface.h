// What the kernel knows of a network interface, its routes and its neighbours.
#pragma once

#include <string>
#include <vector>

#include "base/system.h"
#include "wire/frame.h"

namespace uroce::net {

struct Interface {
  unsigned index = 0;  // 0 if there is none of that name.
  bool up = false;
  uint32_t mtu = 0;
  wire::Mac mac{};
  std::vector<wire::Gid> addresses;
};

Interface read_interface(const std::string& name);

// Of any interface of this network namespace.
bool is_own_address(const wire::Gid& address);

// Becomes readable when a link or an address changes. The contents say nothing that read_interface does not.
Fd watch_interfaces();
void discard_pending(const Fd& socket);

// Each refuses with an explanation.
wire::Gid source_towards(const wire::Gid& destination, unsigned interface);
void check_route(const wire::Gid& source, const wire::Gid& destination, unsigned interface);
wire::Mac find_neighbour(const wire::Gid& source, const wire::Gid& destination, unsigned interface);

}  // namespace uroce::net
