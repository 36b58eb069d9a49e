// The paths of one wire shard, by where they lead.
#pragma once

#include <map>
#include <memory>

#include "transport/roce/path.h"

namespace uroce::roce {

class Paths : Immovable {
 public:
  Paths(uint32_t limit, Duration patience) : limit_(limit), patience_(patience) {}

  // A path that nobody holds may be forgotten at the next call.
  const std::shared_ptr<Path>& to(const engine::Route& route, QueueNumber peer) {
    const Key key{peer.block(), route.user, route.header.destination.bytes};
    if (const auto known = paths_.find(key); known != paths_.end()) return known->second;
    if (paths_.size() >= sweep_at_) {
      std::erase_if(paths_, [](const auto& entry) { return entry.second.use_count() == 1; });
      sweep_at_ = paths_.size() + kMostUnheld;
    }
    return paths_[key] =
               std::make_shared<Path>(limit_, route.header.destination.is_multicast() ? Duration{} : patience_);
  }

  Path* find(const proto::Gid& address, QueueNumber peer, OtherUser user) const {
    const auto known = paths_.find({peer.block(), user, address.bytes});
    return known == paths_.end() ? nullptr : known->second.get();
  }

  void on_icmp_error(const link::IcmpError& error, Instant now) {
    for (const auto& [key, path] : paths_) {
      if (key.address == error.destination.bytes && key.user == OtherUser::kNone) path->on_icmp_error(error, now);
    }
  }

 private:
  static constexpr size_t kMostUnheld = 16384;

  struct Key {
    QpBlock block;
    OtherUser user;
    std::array<uint8_t, 16> address;
    auto operator<=>(const Key&) const = default;  // NOLINT(modernize-use-nullptr): clang 14 mistakes the 0.
  };

  uint32_t limit_;
  Duration patience_;
  std::map<Key, std::shared_ptr<Path>> paths_;
  size_t sweep_at_ = kMostUnheld;
};

}  // namespace uroce::roce
