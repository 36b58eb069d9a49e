// Appends packets to a capture file that several processes may share.
#pragma once

#include <string>

#include "base/system.h"
#include "wire/frame.h"

namespace uroce::net {

class Capture {
 public:
  explicit Capture(const std::string& path);

  // Equal for equal files, and never 0.
  uint64_t identity() const { return identity_; }
  void record(const wire::Envelope& envelope, uint16_t vlan_tag, std::span<const std::byte> packet) const noexcept;

 private:
  Fd file_;
  uint64_t identity_;
};

}  // namespace uroce::net
