// Packets through a Unix socket: between two users, and from a holder that cannot steer. A message is a series of
// trains, each a header in place of IP's and UDP's, and then packets of one size.
#pragma once

#include <optional>

#include "base/system.h"
#include "link/arrival.h"

namespace uroce::link {

// A message of 64 KiB fits with all of its headers.
inline constexpr size_t kTrainsBytes = 68 << 10;

// A change to this needs a new name for the holder, and for the host's peer ids.
struct TrainHeader {
  proto::Envelope envelope;
  uint16_t packet_bytes;
  uint16_t count;
  uint8_t has_icrc;
  uint8_t by_lid;
  uint8_t service_level;
  std::array<uint8_t, 5> zero;
};
static_assert(std::has_unique_object_representations_v<TrainHeader>);

class TrainWriter : Immovable {
 public:
  bool has_room(size_t packet_bytes) const { return size_ + sizeof(TrainHeader) + packet_bytes <= kTrainsBytes; }
  // For one packet of `header.packet_bytes`. It counts only once it is committed.
  std::span<std::byte> reserve(const TrainHeader& header) noexcept;
  void commit() noexcept;
  size_t size() const { return size_; }
  // Gives the errno, or 0. What was written stays until clear().
  int send_to(const Fd& socket) const noexcept;
  void clear() { size_ = 0; }

 private:
  Mapping bytes_ = Mapping::anonymous(kTrainsBytes);
  size_t size_ = 0;
  TrainHeader* last_ = nullptr;
  TrainHeader* reserved_in_ = nullptr;
};

// Gives the number of packets. Empty, with the rest left out, at something that is no train.
std::optional<size_t> read_trains(std::span<const std::byte> message, OtherUser user, uint32_t longest_run,
                                  const ArrivalHandler& handle);

class TrainReader : Immovable {
 public:
  // The kernel discards any descriptors that come. Empty if the other side has hung up, or has sent nonsense.
  std::optional<size_t> receive(const Fd& socket, OtherUser user, uint32_t longest_run, const ArrivalHandler& handle);

 private:
  Mapping bytes_ = Mapping::anonymous(kTrainsBytes);
};

}  // namespace uroce::link
