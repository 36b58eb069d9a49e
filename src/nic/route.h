#pragma once

#include "base/ids.h"
#include "wire/network_header.h"

namespace uroce::nic {

// An address vector, resolved.
struct Route {
  wire::NetworkHeader header;
  Endpoint from;
  Endpoint to;  // Nowhere if no port of this host has the address.
};

}  // namespace uroce::nic
