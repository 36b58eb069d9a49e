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

Peers::Peers(Process& self, progress::EngineThread& progress, std::function<void()> on_change)
    : own_peer_id_(self.peer_id()), progress_(progress), on_change_(std::move(on_change)) {
  processes_[index_of(own_peer_id_)] = &self;
}

[[gnu::noinline]] Contact Peers::dial(PeerId peer_id) noexcept {
  const size_t index = index_of(peer_id);
  const std::lock_guard lock{lock_};
  if (const Link* link = links_[index]; link != nullptr && (!link->process || link->process->alive()))
    return {link->process.get(), true};
  if (peer_id == own_peer_id_) return {};
  links_[index] = nullptr;
  processes_[index] = nullptr;
  if (Clock::now() < shunned_until_[index]) return {};

  Fd socket = shm::dial(peer_id);
  if (!socket) return {};
  if (!shm::is_same_user(socket)) {
    warn(reject(rule::kPeerRefused, "it belongs to another user"), "process {:#x} is out of reach", index);
    return {};
  }
  // One who does not trust us may have hung up already. on_readable() says why.
  if (!shm::send_greeting(socket, kBuildId, own_peer_id_, {}) && errno != EPIPE && errno != ECONNRESET) return {};
  try {
    auto link = std::make_shared<Link>(Link{peer_id, std::move(socket), nullptr});
    progress_.watch(link->socket, [this, link] { on_readable(*link); });
    links_[index] = link.get();
    return {nullptr, true};
  } catch (const std::exception&) {
    return {};  // The request is tried again, as after a lost packet.
  }
}

void Peers::on_readable(Link& link) {
  if (!(link.process ? shm::absorb_rings(link.socket) : accept_greeting(link))) {
    const size_t index = index_of(link.peer_id);
    const std::lock_guard lock{lock_};
    if (links_[index] == &link) {
      links_[index] = nullptr;
      processes_[index] = nullptr;
      if (!link.process) shunned_until_[index] = Clock::now() + kShunned;
    }
    progress_.forget(link.socket);
  }
  if (link.process) link.process->memory().files().drop_withdrawn();
  on_change_();
}

bool Peers::accept_greeting(Link& link) {
  auto greeting = shm::receive_greeting(link.socket);
  if (!greeting && geteuid() != shm::first_user()) {
    warn(reject(rule::kPeerRefused,
                "this process opened the device as user {} and is now user {}, which that one does not trust; call "
                "setuid in both, or in neither",
                shm::first_user(), geteuid()),
         "process {:#x} is out of reach", index_of(link.peer_id));
  }
  if (!greeting) return false;
  if (greeting->build != kBuildId || greeting->files.empty()) {
    warn(reject(rule::kPeerRefused, "it runs another build of uroce"), "process {} is out of reach", greeting->pid);
    return false;
  }
  auto& files = greeting->files;
  files.resize(3);
  try {
    auto process = std::make_unique<Process>(Process::Whose::kPeers, link.peer_id, greeting->pid, files[0],
                                             Process::Files{std::move(files[1]), std::move(files[2])}, link.socket);
    const std::lock_guard lock{lock_};
    link.process = std::move(process);
    processes_[index_of(link.peer_id)] = link.process.get();
    return true;
  } catch (const std::system_error& error) {
    warn(reject(rule::kHostResource, "{}", error.what()), "process {} is out of reach", greeting->pid);
    return false;
  }
}

}  // namespace uroce::engine
