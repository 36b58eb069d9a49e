#include "shm/isolation.h"

#include <fmt/format.h>
#include <netinet/in.h>

#include <cstdio>

#include "shm/local_socket.h"

namespace uroce::shm {
namespace {

Isolation isolation_of(unsigned number, unsigned token) {
  if (number - Isolation::kFirstNumber >= Isolation::kNumbers) return {};
  return {static_cast<uint16_t>(number), fmt::format("{}-{:x}:", number, token)};
}

bool is_udp_port_free(uint16_t port) {
  const Fd probe{socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  const sockaddr_in anywhere{AF_INET, htons(port), {}, {}};
  return bind(probe.get(), reinterpret_cast<const sockaddr*>(&anywhere), sizeof anywhere) == 0 || errno != EADDRINUSE;
}

}  // namespace

// Below those that the kernel hands out by itself.
uint16_t Isolation::udp_port() const { return 24'000 + number; }

const Isolation& isolation() {
  static const Isolation* const ours = [] {
    unsigned number = 0;
    unsigned token = 0;
    if (const char* text = std::getenv(kIsolationVariable)) std::sscanf(text, "%5u-%8x", &number, &token);
    return new Isolation{isolation_of(number, token)};
  }();
  return *ours;
}

IsolationLease::IsolationLease() {
  const uint64_t random = random_bits();
  for (unsigned tried = 0; tried < Isolation::kNumbers; ++tried) {
    const Isolation candidate = isolation_of(
        Isolation::kFirstNumber + (random % Isolation::kNumbers + tried) % Isolation::kNumbers, random >> 32);
    if (candidate.number == slot_of_user(geteuid())) continue;
    name_ = listen_outside_isolation(fmt::format("isolation/{}", candidate.number));
    if (!name_ || !is_udp_port_free(candidate.udp_port())) continue;
    variable_ = candidate.prefix;
    return;
  }
  throw std::system_error(EBUSY, std::generic_category(), "--isolate serves 1000 commands at a time");
}

}  // namespace uroce::shm
