// Sends packets to processes of other users of this host, through a Unix socket to each of their wire shards.
#pragma once

#include <map>

#include "engine/route.h"
#include "link/trains.h"

namespace uroce::link {

// A caller's first message. Trains follow it, and nothing ever comes back.
struct UserHello {
  uint16_t sender;  // Its peer id.
  uint16_t wire_shard;
};

class UserSender : Immovable {
 public:
  explicit UserSender(PeerId own) : own_(own) {}

  // Room for one packet, good until the next call.
  std::span<std::byte> reserve(const engine::Route& route, QpBlock target, size_t bytes, bool has_icrc) noexcept;
  void commit() noexcept { trains_.commit(); }
  void flush() noexcept {
    if (trains_.size() != 0) send_staged();
  }
  size_t staged_bytes() const { return trains_.size(); }
  void close_sockets_for(QpBlock target) noexcept;

 private:
  using Target = std::pair<QpBlock, OtherUser>;

  void send_staged() noexcept;
  Fd dial() const;

  PeerId own_;
  std::map<Target, Fd> sockets_;
  Target staged_for_{};
  TrainWriter trains_;
};

}  // namespace uroce::link
