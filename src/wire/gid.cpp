#include "wire/gid.h"

#include <arpa/inet.h>

namespace uroce::wire {

std::string Gid::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
}

}  // namespace uroce::wire
