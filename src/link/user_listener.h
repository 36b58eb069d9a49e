// Takes calls from processes of other users, which want to send packets. Needs the control lock.
#pragma once

#include <memory>

#include "engine/engine.h"

namespace uroce::link {

class UserListener : Immovable {
 public:
  using Handler = std::function<void(size_t wire_shard, std::shared_ptr<const Fd> socket, OtherUser user)>;

  UserListener(engine::Engine& engine, Handler on_caller);
  void add_peer_id(PeerId peer_id);

 private:
  void accept(const Fd& listener);
  void greet(const std::shared_ptr<const Fd>& socket);

  engine::Engine& engine_;
  Handler on_caller_;
  std::vector<std::pair<uid_t, std::weak_ptr<const Fd>>> callers_;
};

}  // namespace uroce::link
