// Whole Ethernet frames, for RoCE v1 and for VLAN tags, which no UDP socket can make.
#pragma once

#include <linux/if_packet.h>
#include <sys/socket.h>

#include <vector>

#include "base/ids.h"
#include "base/system.h"
#include "link/arrival.h"
#include "proto/packet.h"

namespace uroce::link {

class RawLink {
 public:
  // Takes only frames for those QP numbers. Refuses with an explanation.
  RawLink(unsigned interface, std::span<const QpBlock> blocks, bool with_vlan);
  void keep_only(std::span<const QpBlock> blocks) const;

  const Fd& socket() const { return socket_; }
  void send(const proto::LinkHeader& link, const proto::Envelope& envelope, std::span<std::byte> packet) const noexcept;
  size_t receive(const ArrivalHandler& handle);

 private:
  static constexpr size_t kFramesPerTurn = 32;
  struct Slot {
    std::array<std::byte, proto::kMostFrameHeaderBytes + proto::kMostPacketBytes> bytes;
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(tpacket_auxdata))> control;
    sockaddr_ll from;
    iovec data;
  };

  Fd socket_;
  unsigned interface_;
  std::vector<Slot> slots_{kFramesPerTurn};
};

}  // namespace uroce::link
