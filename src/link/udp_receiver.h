// Reads batches of datagrams, and cuts those that the kernel merged back into packets.
#pragma once

#include "link/arrival.h"
#include "link/socket_address.h"

namespace uroce::link {

class UdpReceiver : Immovable {
 public:
  UdpReceiver();
  // `address` is what the socket is bound to. Returns the number of packets.
  size_t receive(const Fd& socket, const proto::Gid& address, uint32_t longest_run, const ArrivalHandler& handle);

 private:
  static constexpr size_t kBatch = 8;
  static constexpr size_t kDatagramBytes = 64 << 10;

  struct Slot {
    SocketAddress source;
    iovec data;
    alignas(cmsghdr) std::array<std::byte, 128> control;
  };

  void reset(size_t index);
  size_t read(const Fd& socket);

  Mapping buffers_ = Mapping::anonymous(kBatch * kDatagramBytes);
  std::array<Slot, kBatch> slots_{};
  std::array<mmsghdr, kBatch> messages_{};
  bool streaming_ = false;  // After silence, looking for a second datagram would only delay the first.
};

}  // namespace uroce::link
