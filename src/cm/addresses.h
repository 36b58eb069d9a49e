// From IP addresses to the device, port and GIDs that connect them.
#pragma once

#include <rdma/rdma_cma.h>

#include <optional>

#include "verbs/device.h"

namespace uroce::cm {

// An AF_INET or AF_INET6 address. Refuses any other.
class IpAddress {
 public:
  IpAddress() = default;
  explicit IpAddress(const sockaddr* address);
  IpAddress(const proto::Gid& ip, uint16_t port);

  bool is_set() const { return family() != AF_UNSPEC; }
  sa_family_t family() const { return storage_.ss_family; }
  proto::Gid ip() const;
  uint16_t port() const;
  bool is_wildcard() const;
  // These keep the family, and so does an IPv4 address that was given in IPv6's form.
  void set_ip(const proto::Gid& ip);
  void set_port(uint16_t port);
  const sockaddr_storage& storage() const { return storage_; }
  std::string text() const;

 private:
  sockaddr_storage storage_{};
};

// Where a connection leaves from.
struct Place {
  verbs::Device* device;
  uint8_t port;
  uint8_t gid_index;
  verbs::GidEntry entry;
};

// How frames are made: the kind of GID.
struct Framing {
  bool roce_v1 = false;
  uint16_t vlan = 0;
};

bool is_loopback(const proto::Gid& address);

// Every address of this host leads to a port, even one that is in no GID table. Empty for any other address.
std::optional<Place> place_of(const proto::Gid& address, Framing framing = {});
// For one that has no place.
[[noreturn]] void refuse_as_foreign(const IpAddress& address);

struct Way {
  Place place;
  proto::Gid source_ip;
  proto::Gid destination_gid;
};

// `source` is empty to have one chosen. Refuses with an explanation.
Way find_way(std::optional<proto::Gid> source, const proto::Gid& destination, const WireSettings& settings);

}  // namespace uroce::cm
