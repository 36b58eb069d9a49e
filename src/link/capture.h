// Appends packets to a capture file that several processes may share.
#pragma once

#include <string>

#include "base/ids.h"
#include "base/system.h"
#include "proto/frame.h"

namespace uroce::link {

class Capture {
 public:
  Capture(const std::string& path, PeerId own);

  // Of another process, while it runs.
  bool is_also_written_by(PeerId process) const noexcept;
  void record(const proto::Envelope& envelope, uint16_t vlan_tag, std::span<const std::byte> packet) const noexcept;

 private:
  Fd file_;
};

}  // namespace uroce::link
