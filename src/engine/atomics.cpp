#include "engine/atomics.h"

#include "diag/explain.h"
#include "engine/responder.h"

namespace uroce::engine {
namespace {

using mem::Copied;
using mem::Direction;

uint64_t result_of(const Atomic& atomic, uint64_t found) {
  if (atomic.operation == Operation::kCompareSwap) return found == atomic.operand ? atomic.swap : found;
  return atomic.operand + (atomic.operation == Operation::kFetchAdd ? found : 0);
}

bool try_cpu_atomic(std::byte* where, const Atomic& atomic, uint64_t& found) {
  return mem::guarded(mem::range_of(where, sizeof found), {}, [&] {
    const std::atomic_ref word{*reinterpret_cast<uint64_t*>(where)};
    if (atomic.operation == Operation::kFetchAdd) {
      found = word.fetch_add(atomic.operand);
    } else if (atomic.operation == Operation::kAtomicWrite) {
      found = word.exchange(atomic.operand);
    } else {
      word.compare_exchange_strong(found = atomic.operand, atomic.swap);
    }
  });
}

// It lasts no longer than its holder's epoch, so neither garbage nor a process that has been reaped holds one.
class AtomicClaim : Immovable {
 public:
  // If the holder names its thread in its epoch record, the claim can be taken from it while it is stopped.
  AtomicClaim(const Initiator& initiator, uint64_t address)
      : process_(initiator.process()),
        word_(
            process_.header().atomic_claims[address / sizeof address % process_.header().atomic_claims.size()].holder),
        ours_((initiator.epoch_word() & ~uint64_t{0xff}) | index_of(initiator.shard())) {
    for (Backoff backoff; !backoff.has_yielded(); backoff.pause()) {
      uint64_t holder = word_;
      is_held_ =
          (holder == 0 || may_take_from(holder, backoff.has_spun())) && word_.compare_exchange_strong(holder, ours_);
      if (is_held_) return;
    }
  }
  ~AtomicClaim() { word_.compare_exchange_strong(ours_, 0); }
  explicit operator bool() const { return is_held_; }

 private:
  bool may_take_from(uint64_t holder, bool has_waited) const {
    shm::ReaderEpoch& epoch = process_.header().epochs[index_of(peer_id_of(process_of(holder)))][holder % kShards];
    if (epoch.word != ((holder & ~uint64_t{0xff}) | shm::ReaderEpoch::kInside)) return true;
    const pid_t thread = epoch.thread;
    const auto is_stopped = [thread] { return state_of_thread(thread) >= ThreadState::kStopped; };
    if (!has_waited || thread == 0 || !process_.shares_thread_ids() || !is_stopped()) return false;
    for (iovec& vector : epoch.source) std::atomic_ref{vector.iov_len} = 0;
    return is_stopped();  // Else it may have begun its write before that.
  }

  const Process& process_;
  std::atomic<uint64_t>& word_;
  uint64_t ours_;
  bool is_held_ = false;
};

AtomicOutcome read_and_write(Initiator& initiator, uint64_t address, mem::Paging paging, const Atomic& atomic,
                             uint64_t& found) {
  mem::KernelCopy& kernel = initiator.process().memory().kernel();
  shm::ReaderEpoch& epoch = initiator.epoch();
  uint64_t result = 0;
  auto* const result_bytes = reinterpret_cast<std::byte*>(&result);
  for (bool yielding = kernel.can_be_called_off() && initiator.process().shares_thread_ids();;) {
    epoch.source = {iovec{result_bytes, 1}, iovec{result_bytes, sizeof result}};
    epoch.thread = yielding ? this_thread_id() : 0;
    const AtomicClaim claim{initiator, address};
    if (!claim) return AtomicOutcome::kBusy;
    if (kernel.copy(Direction::kFromOwner, address, {reinterpret_cast<std::byte*>(&found), sizeof found}, paging) !=
        Copied::kAll)
      return AtomicOutcome::kMemoryGone;
    result = result_of(atomic, found);
    if (result == found ||
        (yielding ? kernel.copy_unless_called_off(Direction::kToOwner, address, sizeof result, epoch.source)
                  : kernel.copy(Direction::kToOwner, address, {result_bytes, sizeof result}, paging) == Copied::kAll))
      return AtomicOutcome::kDone;
    if (!yielding) return AtomicOutcome::kMemoryGone;
    yielding = std::atomic_ref{epoch.source.front().iov_len} == 0;  // If it was not called off, the page is protected.
  }
}

bool is_stopped(const Process& process) {
  return process.shares_thread_ids() && state_of_thread(process.identity().thread) == ThreadState::kStopped;
}

bool take_ticket(shm::ReaderEpoch& epoch, uint32_t ticket) {
  return epoch.proxied_ticket.compare_exchange_strong(ticket, 0);
}

// During a new epoch. The initiator checked the QP and the rkey in an earlier one, so either may have been revoked.
bool carry_out(Initiator& initiator, const ProxiedAtomic::Request& request, uint64_t& found) {
  const Process& owner = initiator.process();
  QpView qp{};
  const bool is_here = qp.read(owner, request.qp) == shm::Reading::kSound;  // An XRC QP may be another process's.
  KeyView* key =
      initiator.use_key({request.rkey, request.right, request.pd, request.qp, request.iova, sizeof(uint64_t)});
  AtomicOutcome outcome = AtomicOutcome::kMemoryGone;
  if (key != nullptr && address_at(*key, request.iova) % sizeof found == 0 &&
      (!is_here || can_receive(qp.shared->state))) {
    const Atomic atomic{static_cast<Operation>(request.operation), request.operand, request.swap};
    const uint64_t address = address_at(*key, request.iova);
    do {
      outcome = run_atomic(initiator, *key, address, atomic, found);
      if (outcome == AtomicOutcome::kNeedsOwner)
        outcome = read_and_write(initiator, address, key->region.paging, atomic, found);
    } while (outcome == AtomicOutcome::kBusy);
  }
  if (outcome != AtomicOutcome::kDone && is_here && !outlives_bad_requests(qp.type))
    fail_for_request(owner, qp, Syndrome::kAccessError, proxied_atomic_refusal(request.iova, request.rkey), false);
  return outcome == AtomicOutcome::kDone;
}

// A card answers for a process that is stopped.
void stand_in_if_stopped(Initiator& initiator) {
  ProxiedAtomic& proxied = initiator.proxied_atomic();
  const Instant now = Clock::now();
  if (now < proxied.look_at_owner_at) return;
  proxied.look_at_owner_at = now + kStandInDelay;
  EpochGuard epoch;
  if (!epoch.enter(initiator, proxied.request.qp, proxied.request.rkey) || !is_stopped(initiator.process()) ||
      !take_ticket(initiator.epoch(), proxied.request.ticket))
    return;
  proxied.state = carry_out(initiator, proxied.request, proxied.found) ? ProxiedAtomic::State::kDone
                                                                       : ProxiedAtomic::State::kRefused;
  proxied.owner_was_stopped = true;
}

}  // namespace

AtomicOutcome run_atomic(Initiator& initiator, KeyView& key, uint64_t address, const Atomic& atomic,
                         uint64_t& found) noexcept {
  Process& process = initiator.process();
  const mem::Stretch& stretch = process.memory().stretch_at(key.region, address);
  std::byte* word = pointer_to(address + stretch.shift);
  if (!process.is_ours()) {
    if (key.needs_cpu_atomics && stretch.is_mapped)
      return try_cpu_atomic(word, atomic, found) ? AtomicOutcome::kDone : AtomicOutcome::kMemoryGone;
    bool& was_stopped = initiator.proxied_atomic().owner_was_stopped;
    was_stopped = was_stopped && is_stopped(process);
    if (key.needs_cpu_atomics && !was_stopped) return AtomicOutcome::kNeedsOwner;
    if (process.header().has_foreign_atomics == 0) process.header().has_foreign_atomics = 1;
  } else if (key.needs_cpu_atomics || process.header().has_foreign_atomics == 0) {
    // This claim cannot be taken from us, so we hold one only where no peer is likely to be waiting for it.
    initiator.epoch().thread = 0;
    const AtomicClaim claim{initiator, address};
    if (!claim) return AtomicOutcome::kBusy;
    if (try_cpu_atomic(word, atomic, found)) return AtomicOutcome::kDone;
  }
  return read_and_write(initiator, address, key.region.paging, atomic, found);
}

bool ask_owner(Initiator& initiator, const KeyUse& use, const Atomic& atomic) noexcept {
  ProxiedAtomic& proxied = initiator.proxied_atomic();
  if (proxied.state != ProxiedAtomic::State::kIdle) return false;
  const uint32_t ticket = proxied.request.ticket % UINT32_MAX + 1;
  proxied.request = {use.iova, atomic.operand, atomic.swap,
                     use.key,  use.pd,         use.qp,
                     ticket,   use.right,      static_cast<uint32_t>(atomic.operation)};
  proxied.look_at_owner_at = Clock::now() + kStandInDelay;
  initiator.epoch().proxied_ticket = ticket;
  const bool sent = initiator.process().send({shm::Note::Kind::kAtomic, static_cast<uint32_t>(initiator.shard()),
                                              std::bit_cast<decltype(shm::Note::details)>(proxied.request)});
  if (sent) proxied.state = ProxiedAtomic::State::kRequested;
  return sent;
}

std::optional<shm::Note> run_proxied_atomic(Process& self, ProcessId sender, const shm::Note& note) noexcept {
  const auto request = std::bit_cast<ProxiedAtomic::Request>(note.details);
  const ScopedLock lock{self.own_side().shards.lock_of(kFirstWireShard)};
  if (!take_ticket(self.header().epochs[index_of(peer_id_of(sender))][note.subject % kShards], request.ticket))
    return std::nullopt;
  Initiator& initiator = self.initiator(kFirstWireShard);
  EpochGuard epoch;
  static_cast<void>(epoch.enter(initiator, request.qp, request.rkey));  // Pages do not move while this thread is awake.
  uint64_t found = 0;
  const bool done = carry_out(initiator, request, found);
  return shm::Note{shm::Note::Kind::kAtomicDone, note.subject, {request.ticket, done ? 1U : 0U, found}};
}

void on_proxied_atomic_done(Process& owner, const shm::Note& answer) noexcept {
  const auto shard = static_cast<Shard>(answer.subject % kShards);
  const ScopedLock lock{owner.own_side().shards.lock_of(shard)};
  ProxiedAtomic& proxied = owner.initiator(shard).proxied_atomic();
  if (proxied.state != ProxiedAtomic::State::kRequested || proxied.request.ticket != answer.details[0]) return;
  proxied.state = answer.details[1] != 0 ? ProxiedAtomic::State::kDone : ProxiedAtomic::State::kRefused;
  proxied.found = answer.details[2];
}

Initiator* PendingAtomic::find() const {
  Process* owner = peers_.find(owner_);
  return owner == nullptr ? nullptr : &owner->initiator(shard_);
}

PendingAtomic::Outcome PendingAtomic::collect(uint64_t& found) {
  using enum ProxiedAtomic::State;
  Initiator* initiator = find();
  const ProxiedAtomic* proxied = initiator != nullptr ? &initiator->proxied_atomic() : nullptr;
  if (proxied != nullptr && proxied->state == kRequested) stand_in_if_stopped(*initiator);
  const ProxiedAtomic::State state = proxied != nullptr ? proxied->state : kIdle;
  if (state == kRequested) return Outcome::kWaiting;
  if (state == kDone) found = proxied->found;
  abandon();
  if (state == kDone) return Outcome::kDone;
  return state == kRefused ? Outcome::kRefused : Outcome::kOwnerGone;
}

void PendingAtomic::abandon() {
  if (Initiator* initiator = *this ? find() : nullptr) initiator->proxied_atomic().state = ProxiedAtomic::State::kIdle;
  owner_ = ProcessId::kNone;
}

Status proxied_atomic_refusal(uint64_t address, uint32_t rkey) {
  return reject(rule::kMemoryGone, "{:#x} of rkey {:#x} is unmapped, or was withdrawn meanwhile", address, rkey);
}

}  // namespace uroce::engine
