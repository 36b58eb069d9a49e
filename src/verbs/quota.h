// The count of a device's objects against each limit.
#pragma once

#include "base/system.h"
#include "shm/host_counts.h"

namespace uroce::verbs {

class Device;

enum class Resource : uint8_t { kPd, kMr, kMw, kAh, kCq, kQp, kSrq, kDeviceMemory, kReadDepth };

// This process's.
struct Usage {
  uint64_t of(Resource resource) const { return amounts.at(static_cast<size_t>(resource)); }

  std::array<uint64_t, static_cast<size_t>(Resource::kReadDepth) + 1> amounts{};
  shm::HostCounts on_host;
};

// Holds some of a limited thing for an object's lifetime.
class Quota : Immovable {
 public:
  Quota(Device& device, Resource resource, uint64_t amount = 1);
  ~Quota() { hold(0); }

  // Refuses with nothing changed.
  void resize(uint64_t amount);

 private:
  void hold(uint64_t amount) noexcept;

  Device& device_;
  Resource resource_;
  PeerId peer_id_;
  uint64_t amount_ = 0;
};

}  // namespace uroce::verbs
