#include "engine/peers.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>

#include "diag/explain.h"
#include "engine/initiator.h"

namespace uroce::engine {
namespace {

using namespace std::chrono_literals;
using NoteKind = shm::Note::Kind;

// A process that turned us away counts as absent for this long, so that requests to it time out.
constexpr Duration kShunned = 100ms;
// One that has not answered by the first may be stopped. By the second, it counts as absent.
constexpr Duration kPatienceWithGreeting = 10ms;
constexpr Duration kLongestPending = 1s;

shm::Identity identity_in(const shm::SharedMemory& shared) {
  shm::Identity identity{};
  if (reinterpret_cast<shm::Header*>(shared.start())->identity.read(identity) != shm::Reading::kSound ||
      identity.version != shm::kLayoutVersion)
    throw std::system_error(EPROTO, std::generic_category(), "its shared memory does not say who it is");
  return identity;
}

bool is_shortage(int error) {
  return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS || error == EAGAIN;
}

}  // namespace

Peers::Peers(Process& self, std::vector<int> files, Handlers handlers)
    : self_(self), files_(std::move(files)), handlers_(std::move(handlers)) {}

void Peers::listen(PeerId peer_id, Fd listener) {
  const Fd& socket = listeners_.emplace_back(std::move(listener));
  processes_[index_of(peer_id)] = &self_;
  self_.own_side().progress.watch(
      socket, [this, &socket] { accept_caller(socket); }, progress::Needs::kNothing);
}

Peers::Link& Peers::add_link(Link link) {
  auto added = std::make_shared<Link>(std::move(link));
  links_.reserve(links_.size() + 1);
  self_.own_side().progress.watch(
      *added->socket, [this, added] { on_readable(*added); }, progress::Needs::kNothing);
  return *links_.emplace_back(std::move(added));
}

[[gnu::noinline]] Contact Peers::dial(PeerId peer_id) noexcept {
  if (lock_.is_mine()) return {nullptr, true};  // In a signal handler.
  const ScopedLock lock{lock_};
  try {
    return dial_locked(peer_id);
  } catch (const std::exception&) {
    return {nullptr, false, ENOMEM};
  }
}

Contact Peers::dial_locked(PeerId peer_id) {
  const size_t index = index_of(peer_id);
  if (Process* process = processes_[index]) {
    if (process->alive()) return {process, false};
    processes_[index] = nullptr;
    dialled_[index] = nullptr;
  }
  const Instant now = Clock::now();
  if (Link* link = dialled_[index]) {
    // The failure is told once. Whoever asks after that has another try.
    if (link->error > 0) return {nullptr, false, std::exchange(link->error, -1)};
    if (std::exchange(link->error, 0) != 0 && shm::send_note(*link->socket, {NoteKind::kWantFiles})) {
      link->asked_at = now;
      link->looked_in_proc = false;
      self_.own_side().progress.wake_by(now + kPatienceWithGreeting);
    }
    return {nullptr, now < link->asked_at + kLongestPending};
  }
  if (now < shunned_until_[index]) return {};

  Fd socket = shm::dial(peer_id);
  if (!socket) return {nullptr, false, errno != EAGAIN && is_shortage(errno) ? errno : 0};
  if (!shm::is_same_user(socket)) {
    warn(reject(rule::kPeerRefused, "it belongs to another user"), "process {:#x} is out of reach", index);
    return {};
  }
  // One who does not trust us may have hung up already. take_greeting() says why.
  const auto files = shm::is_still_our_user(socket) ? files_ : std::span<const int>{};
  if (!shm::send_greeting(socket, self_.id(), files) && errno != EPIPE && errno != ECONNRESET &&
      !shm::send_greeting(socket, self_.id(), {}))
    return {};
  dialled_[index] = &add_link({std::make_shared<Fd>(std::move(socket)), peer_id, now});
  self_.own_side().progress.wake_by(now + kPatienceWithGreeting);
  return {nullptr, true};
}

void Peers::accept_caller(const Fd& listener) {
  self_.own_side().progress.want_control();  // If there is no descriptor for the caller, its doorbell cannot reach us.
  Fd socket = shm::accept_own_user(listener);
  const ScopedLock lock{lock_};
  if (socket) add_link({std::make_shared<Fd>(std::move(socket))});
}

void Peers::on_readable(Link& link) {
  if (!(link.greeted ? take_notes(link) : take_greeting(link))) drop(link);
}

bool Peers::take_greeting(Link& link) {
  const bool we_called = link.dialled != PeerId::kNone;
  auto greeting = shm::receive_greeting(*link.socket);
  if (!greeting && we_called && geteuid() != shm::first_user()) {
    warn(reject(rule::kPeerRefused,
                "this process opened the device as user {} and is now user {}, which that one does not trust; call "
                "setuid in both, or in neither",
                shm::first_user(), geteuid()),
         "process {:#x} is out of reach", index_of(link.dialled));
  }
  if (!greeting) return false;
  const bool understood = greeting->version == shm::kLayoutVersion;
  if (!understood && we_called)
    warn(reject(rule::kPeerRefused, "it runs another version of uroce"), "process {} is out of reach",
         shm::pid_at(*link.socket));
  if (!we_called && !shm::send_greeting(*link.socket, self_.id(), understood ? files_ : std::span<const int>{}))
    shm::send_greeting(*link.socket, self_.id(), {});  // Too many descriptors are in flight, or it has gone.
  if (!understood || peer_id_of(greeting->process) == PeerId::kNone || greeting->process == self_.id()) return false;
  {
    const ScopedLock lock{lock_};
    link.id = greeting->process;
  }
  link.greeted = true;
  adopt(link, std::move(greeting->files), greeting->files_lost);
  return true;
}

bool Peers::take_notes(Link& link) {
  constexpr int kNotesPerTurn = 64;
  for (int taken = 0; taken < kNotesPerTurn; ++taken) {
    shm::Note note{};
    shm::Received received = shm::receive(*link.socket, shm::bytes_of(note));
    if (received.outcome != shm::Received::Outcome::kMessage)
      return received.outcome == shm::Received::Outcome::kNothingYet;
    if (note.kind == NoteKind::kWantFiles) {
      if (link.dialled == PeerId::kNone) shm::send_note(*link.socket, {NoteKind::kFiles}, files_);
    } else if (note.kind == NoteKind::kFiles) {
      adopt(link, std::move(received.files), received.files_lost);
    } else {
      const auto answer = [&](const shm::Note& reply) {
        link.unsent.push_back(reply);
        send_unsent(link);
      };
      Delivery delivery{link.id, find(link.id), note, received.files.empty() ? Fd{} : std::move(received.files.front()),
                        answer,  *link.socket};
      handlers_.on_note(delivery);
    }
  }
  return true;
}

void Peers::send_unsent(Link& link) {
  while (!link.unsent.empty() && shm::send_note(*link.socket, link.unsent.front())) link.unsent.pop_front();
  if (!link.unsent.empty()) self_.own_side().progress.wake_by(Clock::now() + kShunned);
}

void Peers::adopt(Link& link, std::vector<Fd> files, bool files_lost) {
  try {
    if (met_.contains(link.id)) return install(link, {}, {});
    if (files_lost || files.empty())
      throw std::system_error(EMFILE, std::generic_category(), "receiving its descriptors");
    files.resize(3);
    auto shared = std::make_unique<shm::SharedMemory>(std::move(files[0]));
    const shm::Identity identity = identity_in(*shared);
    if (identity.id != link.id)
      throw std::system_error(EPROTO, std::generic_category(), "its shared memory is another's");
    const bool has_arena = identity.arena >= 0;
    install(link, identity,
            {std::move(shared), std::move(files[has_arena ? 2 : 1]), has_arena ? std::move(files[1]) : Fd{}});
  } catch (const std::exception& error) {
    const auto* system = dynamic_cast<const std::system_error*>(&error);
    const int code = system != nullptr ? system->code().value() : ENOMEM;
    if (link.dialled == PeerId::kNone) return;  // We may never need it.
    if (!is_shortage(code))
      warn(reject(rule::kSharedMemoryGarbled, "{}", error.what()), "process {} is out of reach",
           shm::pid_at(*link.socket));
    {
      const ScopedLock lock{lock_};
      link.error = is_shortage(code) ? code : 0;
      link.asked_at = {};
    }
    handlers_.on_change();
  }
}

// The last two arguments are not used if we have met it already.
void Peers::install(Link& link, const shm::Identity& identity, Process::Files files) {
  auto known = met_.find(link.id);
  if (known == met_.end())
    known = met_.emplace(link.id, std::make_unique<Process>(self_.own_side(), identity, std::move(files), link.socket))
                .first;
  if (Process* process = known->second.get(); process->alive()) {
    const ScopedLock lock{lock_};
    for (const PeerId peer_id : {process->peer_id(), link.dialled}) {
      if (peer_id != PeerId::kNone && !is_ours(peer_id)) processes_[index_of(peer_id)] = process;
    }
  }
  handlers_.on_change();
}

// A card answers for a process that is stopped, so we fetch what its greeting would have brought.
void Peers::look_in_proc(Link& link) {
  const std::filesystem::path process = fmt::format("/proc/{}", shm::pid_at(*link.socket));
  const std::string name = fmt::format("/memfd:{} ", shm::kSharedMemoryName);
  std::error_code ignored;
  for (const auto& descriptor : std::filesystem::directory_iterator{process / "fd", ignored}) {
    if (!read_symlink(descriptor, ignored).native().starts_with(name)) continue;
    try {
      auto shared = std::make_unique<shm::SharedMemory>(open_uncancelled(descriptor.path().c_str(), O_RDWR));
      const shm::Identity identity = identity_in(*shared);
      if (peer_id_of(identity.id) != link.dialled) continue;  // It also holds those of its peers.
      // If it is still alive once these are open, they are not those of a program that it has become since.
      Fd memory = open_uncancelled((process / "mem").c_str(), O_RDWR);
      Fd arena = open_uncancelled((process / "fd" / std::to_string(identity.arena)).c_str(), O_RDWR);
      if (!memory || !reinterpret_cast<shm::Header*>(shared->start())->lifeline.is_held_by(identity.thread)) continue;
      {
        const ScopedLock lock{lock_};
        link.id = identity.id;
      }
      return install(link, identity, {std::move(shared), std::move(memory), std::move(arena)});
    } catch (const std::system_error&) {
      continue;  // Its greeting may yet come.
    }
  }
}

std::vector<std::shared_ptr<Peers::Link>> Peers::all_links() {
  const ScopedLock lock{lock_};
  return links_;
}

void Peers::on_alarm() {
  std::vector<std::shared_ptr<Link>> unanswered;
  {
    const ScopedLock lock{lock_};
    const Instant now = Clock::now();
    for (const auto& link : links_) {
      send_unsent(*link);
      if (link->dialled == PeerId::kNone || link->looked_in_proc || processes_[index_of(link->dialled)] != nullptr)
        continue;
      if (now < link->asked_at + kPatienceWithGreeting) {
        self_.own_side().progress.wake_by(link->asked_at + kPatienceWithGreeting);
      } else if (!std::exchange(link->looked_in_proc, true) && link->asked_at != Instant{}) {
        unanswered.push_back(link);
      }
    }
  }
  for (const auto& link : unanswered) look_in_proc(*link);
}

// A link is closed only by a refusal, or when its process has ended or closed its last device.
void Peers::drop(Link& link) {
  self_.own_side().progress.forget(*link.socket);
  auto process = met_.extract(link.id);
  {
    const ScopedLock lock{lock_};
    if (const size_t index = index_of(link.dialled); dialled_[index] == &link) {
      dialled_[index] = nullptr;
      if (!link.greeted) shunned_until_[index] = Clock::now() + kShunned;
    }
    std::erase_if(links_, [&](const auto& other) { return other.get() == &link; });
    if (link.id != ProcessId::kNone) last_departed_[index_of(peer_id_of(link.id))] = link.id;
    for (std::atomic<Process*>& known : processes_) {
      if (process && known == process.mapped().get()) known = nullptr;
    }
  }
  for (size_t index = 0; process && index < kShards; ++index) {
    const auto shard = static_cast<Shard>(index);
    const ScopedLock lock{self_.own_side().shards.lock_of(shard)};
    if (Initiator* initiator = process.mapped()->initiator_if_any(shard)) initiator->ring().on_target_gone();
  }
  if (process) departed_.push_back(std::move(process.mapped()));
  if (link.id != ProcessId::kNone) handlers_.on_departure(link.id);
  handlers_.on_change();
}

void Peers::free_departed() { departed_.clear(); }

bool Peers::has_died(ProcessId id) noexcept {
  if (id == self_.id() || lock_.is_mine()) return false;
  {
    const ScopedLock lock{lock_};
    // Two processes that called each other have two links, which a death closes one by one. Judging by one alone, we
    // would take the answer back when that one is dropped.
    bool has_hung_up = false;
    for (const auto& link : links_) {
      if (link->id != id) continue;
      if (!shm::has_hung_up(*link->socket)) return false;
      has_hung_up = true;
    }
    if (has_hung_up || last_departed_[index_of(peer_id_of(id))] == id) return true;
  }
  // Its greeting is unread, or the id is garbage.
  const Contact holder = reach(peer_id_of(id));
  return holder.process != nullptr ? find(id) == nullptr
                                   : !holder.pending && holder.error == 0 && !shm::dial(peer_id_of(id));
}

void Peers::tell_all(const shm::Note& note) {
  for (const auto& link : all_links()) shm::send_note(*link->socket, note);
}

}  // namespace uroce::engine
