#include "engine/announcer.h"

#include "engine/opcodes.h"

namespace uroce::engine {

shm::Sealed<shm::Clearance>& clearance_of(const Process& process, uint32_t key) noexcept {
  auto& clearances = process.header().clearances;
  return clearances[key_index(key) % clearances.size()];
}

bool is_cleared(const Process& target, const RemoteAccess& access) noexcept {
  shm::Clearance cleared{};
  return access.length == 0 ||
         (clearance_of(target, access.rkey).read(cleared) == shm::Reading::kSound && cleared.key == access.rkey &&
          covers({.iova = cleared.iova, .length = cleared.length}, access.iova, access.length));
}

void hear_of(const Process& self, const RemoteAccess& access) noexcept {
  if (!is_cleared(self, access)) self.own_side().on_access(access);
}

shm::Note hear_of(const Process& self, ProcessId sender, const shm::Note& note) noexcept {
  const auto [ticket, qps, rkey, iova, length, opcode] = note.details;
  hear_of(self, {static_cast<QpId>(qps), QueueNumber{static_cast<uint32_t>(qps >> 32)}, static_cast<uint32_t>(rkey),
                 iova, static_cast<uint32_t>(length), static_cast<uint8_t>(opcode % kOpcodes.size())});
  self.header().epochs[index_of(peer_id_of(sender))][note.subject % kShards].heard_ticket = ticket;
  return {shm::Note::Kind::kAccessHeard};
}

bool Announcer::is_heard(Initiator& at_target, const RemoteAccess& access, Psn psn) noexcept {
  constexpr std::chrono::seconds kPatienceWithTarget{1};
  const Process& target = at_target.process();
  if (target.is_ours()) hear_of(target, access);
  if (target.is_ours() || is_cleared(target, access)) return true;
  if (announced_) {
    const bool has_answered = static_cast<int32_t>(at_target.epoch().heard_ticket - ticket_) >= 0;
    // A target that is stopped still answers requests, so it is not asked again until it has caught up.
    if (!has_answered) return Clock::now() >= give_up_at_;
    if (announced_ == psn) return true;
  }
  ticket_ = at_target.next_ticket();
  give_up_at_ = Clock::now() + kPatienceWithTarget;
  const uint64_t qps = uint64_t{access.source.raw()} << 32 | static_cast<uint32_t>(access.qp);
  const bool is_sent = target.send({shm::Note::Kind::kAccess,
                                    static_cast<uint32_t>(at_target.shard()),
                                    {ticket_, qps, access.rkey, access.iova, access.length, access.opcode}});
  announced_ = is_sent ? std::optional{psn} : std::nullopt;
  return !is_sent;
}

}  // namespace uroce::engine
