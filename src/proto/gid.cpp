#include "proto/gid.h"

#include <arpa/inet.h>

namespace uroce::proto {

std::string Gid::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
}

}  // namespace uroce::proto
