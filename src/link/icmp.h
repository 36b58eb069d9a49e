// What routers and hosts answer to packets that they cannot deliver.
#pragma once

#include <optional>
#include <string>

#include "base/system.h"
#include "proto/gid.h"

namespace uroce::link {

struct IcmpError {
  enum class Kind : uint8_t { kPortClosed, kNoRoute, kTimeExceeded, kTooBig };
  Kind kind;
  proto::Gid destination;
  std::optional<proto::Gid> reporter;  // Empty for our own kernel.
  int error;
  uint32_t mtu;

  std::string text() const;
};

// Has the kernel keep them for a UDP socket. Each also fails that socket's next send, once.
void keep_icmp_errors(const Fd& socket);
// Empty when none is left.
std::optional<IcmpError> take_icmp_error(const Fd& socket);

}  // namespace uroce::link
