#include "engine/peers.h"

#include "diag/explain.h"

namespace uroce::engine {
namespace {

// A process that turned us away counts as absent for this long, so that requests to it time out.
constexpr std::chrono::milliseconds kShunned{100};

}  // namespace

const uint64_t kBuildId =
#include "build_id.inc"
    ;

Peers::Peers(Node& self, progress::ProgressThread& progress, std::function<void()> on_change)
    : own_slot_(self.slot()), progress_(progress), on_change_(std::move(on_change)) {
  nodes_[index_of(own_slot_)] = &self;
}

[[gnu::noinline]] Contact Peers::dial(Slot slot) noexcept {
  const size_t index = index_of(slot);
  const std::lock_guard lock{lock_};
  if (const Link* link = links_[index]; link != nullptr && (!link->node || link->node->alive()))
    return {link->node.get(), true};
  if (slot == own_slot_) return {};
  links_[index] = nullptr;
  nodes_[index] = nullptr;
  if (Clock::now() < shunned_until_[index]) return {};

  Fd socket = shm::dial(slot);
  if (!socket) return {};
  if (!shm::is_same_user(socket)) {
    warn(reject(rule::kPeerRefused, "it belongs to another user"), "process {:#x} is out of reach", index);
    return {};
  }
  // One who does not trust us may have hung up already. on_readable() says why.
  if (!shm::send_greeting(socket, kBuildId, own_slot_, {}) && errno != EPIPE && errno != ECONNRESET) return {};
  try {
    auto link = std::make_shared<Link>(Link{slot, std::move(socket), nullptr});
    progress_.watch(link->socket, [this, link] { on_readable(*link); });
    links_[index] = link.get();
    return {nullptr, true};
  } catch (const std::exception&) {
    return {};  // The request is tried again, as after a lost packet.
  }
}

void Peers::on_readable(Link& link) {
  if (!(link.node ? shm::absorb_rings(link.socket) : accept_greeting(link))) {
    const size_t index = index_of(link.slot);
    const std::lock_guard lock{lock_};
    if (links_[index] == &link) {
      links_[index] = nullptr;
      nodes_[index] = nullptr;
      if (!link.node) shunned_until_[index] = Clock::now() + kShunned;
    }
    progress_.forget(link.socket);
  }
  if (link.node) link.node->memory().files().drop_withdrawn();
  on_change_();
}

bool Peers::accept_greeting(Link& link) {
  auto greeting = shm::receive_greeting(link.socket);
  if (!greeting && geteuid() != shm::first_user()) {
    warn(reject(rule::kPeerRefused,
                "this process opened the device as user {} and is now user {}, which that one does not trust; call "
                "setuid in both, or in neither",
                shm::first_user(), geteuid()),
         "process {:#x} is out of reach", index_of(link.slot));
  }
  if (!greeting) return false;
  if (greeting->build != kBuildId || greeting->files.empty()) {
    warn(reject(rule::kPeerRefused, "it runs another build of uroce"), "process {} is out of reach", greeting->pid);
    return false;
  }
  auto& files = greeting->files;
  files.resize(3);
  try {
    auto node = std::make_unique<Node>(Node::Whose::kPeers, link.slot, greeting->pid, files[0],
                                       Node::Files{std::move(files[1]), std::move(files[2])}, link.socket);
    const std::lock_guard lock{lock_};
    link.node = std::move(node);
    nodes_[index_of(link.slot)] = link.node.get();
    return true;
  } catch (const std::system_error& error) {
    warn(reject(rule::kHostResource, "{}", error.what()), "process {} is out of reach", greeting->pid);
    return false;
  }
}

}  // namespace uroce::engine
