// Stages packets, seals them, and hands runs of equal ones to the kernel as one datagram each (GSO).
#pragma once

#include <map>

#include "base/ids.h"
#include "link/socket_address.h"
#include "proto/frame.h"

namespace uroce::link {

class UdpSender : Immovable {
 public:
  UdpSender(unsigned interface, bool segmentation_offload) : interface_(interface), offload_(segmentation_offload) {}

  // Room for one packet, good until the next call.
  std::span<std::byte> reserve(size_t bytes) noexcept;
  // Queues the packet last reserved, and returns the envelope that it will travel in.
  proto::Envelope commit(const proto::NetworkHeader& header, PeerId target, std::span<std::byte> packet) noexcept;
  void flush() noexcept;
  // A packet opens the socket that it needs, but cannot report a failure.
  void open_socket_for(const proto::Gid& address, PeerId target);
  void close_sockets_for(PeerId target) noexcept;
  size_t staged_bytes() const { return staged_; }

 private:
  static constexpr size_t kStagingBytes = 160 << 10;
  static constexpr size_t kMostDatagrams = 32;

  // Never connected, so that the kernel numbers each datagram's packets 0, 1, 2, which the ICRC covers. There is one
  // for each target peer id, or a receiving kernel could merge packets for different processes.
  struct Source {
    Fd socket;
    uint16_t port;
  };
  struct Datagram {
    const Source* source;
    proto::NetworkHeader header;
    SocketAddress to;
    iovec data;
    size_t segment_bytes;
    uint16_t segments;
    alignas(cmsghdr) std::array<std::byte, 4 * CMSG_SPACE(sizeof(int))> control;
  };

  const Source& source_for(const proto::Gid& address, PeerId target) noexcept;
  bool extends(const Datagram& datagram, const Source& source, const proto::NetworkHeader& header, size_t bytes) const;
  static msghdr describe(Datagram& datagram);
  void note_failure(const Datagram& datagram, int error);

  unsigned interface_;
  bool offload_;
  std::map<std::pair<PeerId, std::array<uint8_t, 16>>, Source> sources_;
  Mapping staging_ = Mapping::anonymous(kStagingBytes);
  size_t staged_ = 0;
  std::array<Datagram, kMostDatagrams> datagrams_{};
  size_t count_ = 0;
};

}  // namespace uroce::link
