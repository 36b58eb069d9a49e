// Stages packets, seals them, and hands runs of equal ones to the kernel as one datagram each (GSO).
#pragma once

#include <map>

#include "base/ids.h"
#include "link/icmp.h"
#include "link/socket_address.h"
#include "proto/icrc.h"

namespace uroce::link {

class UdpSender : Immovable {
 public:
  UdpSender(unsigned interface, bool segmentation_offload);

  // Room for one packet, good until the next call.
  std::span<std::byte> reserve(size_t bytes) noexcept;
  // Seals and queues the packet last reserved.
  void commit(const proto::NetworkHeader& header, QpBlock target, std::span<std::byte> packet,
              bool shares_socket = false) noexcept;
  // That the packet last committed will travel in.
  proto::Envelope last_envelope() const;
  void flush() noexcept {
    if (count_ != 0) send_staged();
  }
  // A packet opens the socket that it needs, but cannot report a failure.
  void open_socket_for(const proto::Gid& address, QpBlock target);
  void close_sockets_for(QpBlock target) noexcept;
  size_t staged_bytes() const { return staged_; }
  // In the kernel, on their way out.
  size_t queued_bytes(const proto::Gid& address, QpBlock target) noexcept;

  // Readable while take_error() has work.
  const Fd& errors() const { return errors_; }
  std::optional<IcmpError> take_error();

 private:
  static constexpr size_t kStagingBytes = 160 << 10;
  static constexpr size_t kMostDatagrams = 32;

  // Never connected, so that the kernel numbers each datagram's packets 0, 1, 2, which the ICRC covers. There is one
  // for each target block, or a receiving kernel could merge packets for different sockets.
  struct Source {
    Fd socket;
    uint16_t port;
  };
  struct Datagram {
    const Source* source;
    QpBlock target;
    proto::NetworkHeader header;
    SocketAddress to;
    iovec data;
    size_t segment_bytes;
    uint16_t segments;
    alignas(cmsghdr) std::array<std::byte, 4 * CMSG_SPACE(sizeof(int))> control;
  };

  const Source& source_for(const proto::Gid& address, QpBlock target) noexcept;
  bool extends(const Datagram& datagram, QpBlock target, const proto::NetworkHeader& header, size_t bytes) const;
  static msghdr describe(Datagram& datagram);
  void send_staged() noexcept;
  void note_failure(const Datagram& datagram, int error);

  unsigned interface_;
  bool offload_;
  Fd errors_;
  proto::FlowIcrc icrc_;
  std::map<std::pair<QpBlock, std::array<uint8_t, 16>>, Source> sources_;
  Mapping staging_ = Mapping::anonymous(kStagingBytes);
  size_t staged_ = 0;
  std::array<Datagram, kMostDatagrams> datagrams_{};
  size_t count_ = 0;
};

}  // namespace uroce::link
