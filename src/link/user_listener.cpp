#include "link/user_listener.h"

#include "diag/explain.h"
#include "link/user_sender.h"

namespace uroce::link {

UserListener::UserListener(engine::Engine& engine, Handler on_caller)
    : engine_(engine), on_caller_(std::move(on_caller)) {
  add_peer_id(engine.self().peer_id());
}

void UserListener::add_peer_id(PeerId peer_id) {
  const Fd& listener = engine_.host_name(peer_id).listener;
  if (listener) engine_.progress().watch(listener, [this, &listener] { accept(listener); });
}

void UserListener::accept(const Fd& listener) {
  const auto socket = std::make_shared<const Fd>(shm::accept_any_user(listener));
  const uid_t user = shm::user_at(*socket);
  std::erase_if(callers_, [](const auto& caller) { return caller.second.expired(); });
  const size_t most = shm::most_sockets_per_user();
  if (static_cast<size_t>(std::ranges::count(callers_, user, &decltype(callers_)::value_type::first)) >= most) {
    return warn(diag::Origin::nowhere(),
                reject(rule::kHostResource,
                       "that user has {} sockets here, a quarter of `ulimit -n`\n  fix: raise `ulimit -n`", most),
                "packets from user {} are being refused", user);
  }
  callers_.emplace_back(user, socket);
  engine_.progress().watch(*socket, [this, socket] {
    engine_.progress().forget(*socket);
    greet(socket);
  });
}

// Most callers only want to know who we are, and hang up.
void UserListener::greet(const std::shared_ptr<const Fd>& socket) {
  UserHello hello{};
  if (shm::receive_only_bytes(*socket, shm::bytes_of(hello)) != shm::Received::Outcome::kMessage ||
      hello.sender >= kPeerIdCount || hello.wire_shard >= kWireShards)
    return;
  const OtherUser user = shm::identify(*socket, static_cast<PeerId>(hello.sender));
  if (user != OtherUser::kNone) on_caller_(hello.wire_shard, socket, user);
}

}  // namespace uroce::link
