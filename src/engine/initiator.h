// One shard's dealings with one process, which may be our own. Everything needs the shard's lock.
#pragma once

#include "engine/cq_events.h"
#include "engine/keys.h"
#include "engine/ring_writer.h"

namespace uroce::engine {

// An atomic that only the memory's owner can carry out, from the request until its answer is collected.
struct ProxiedAtomic {
  enum class State : uint8_t { kIdle, kRequested, kDone, kRefused };
  struct Request {
    uint64_t iova;
    uint64_t operand;
    uint64_t swap;
    uint32_t rkey;
    PdId pd;
    QpId qp;
    uint32_t ticket;
    uint32_t right;
    uint32_t operation;
  };
  State state = State::kIdle;
  Request request{};
  Instant look_at_owner_at{};
  bool owner_was_stopped = false;  // At the last one, so it is not asked while it stays so.
  uint64_t found = 0;
};

class Initiator : Immovable {
 public:
  Initiator(Process& process, Shard shard) noexcept;

  Process& process() const { return process_; }
  Shard shard() const { return shard_; }
  RingWriter& ring() { return ring_; }
  ProxiedAtomic& proxied_atomic() { return proxied_atomic_; }
  shm::ReaderEpoch& epoch() const { return epoch_; }
  uint32_t next_ticket() { return ++tickets_; }
  uint64_t epoch_word() const { return own_bits_ | uint64_t{epochs_ & 0xff'ffff} << 8; }

  // During an epoch. Null if the key does not allow this use; else it may be used until the next call.
  KeyView* use_key(const KeyUse& use) noexcept {
    if (use.key != key_) [[unlikely]] {
      epoch_.key = key_ = use.key;
      fence_if_weakly_ordered();
    }
    return look_up(use);
  }
  // During an epoch, before following an indirect key. From then on look_up may be used in any process.
  void use_any_key() noexcept {
    epoch_.key = key_ = kAnyKey;
    fence_if_weakly_ordered();
  }
  // Holds the pieces of the last request that was gathered the slow way.
  std::vector<mem::Piece>& many_pieces() { return many_pieces_; }
  // In our own process, whoever withdraws a key waits for the shard's lock, so no epoch is needed.
  KeyView* look_up(const KeyUse& use) noexcept { return keys_.look_up(process_, use); }

  // After a completion has been published. The sleeper is woken when the epoch ends, so that our send's CQE is
  // visible before it can reply. No card shows the other order, and tgt fails on it.
  void raise_cq_event(const InboxView& inbox, bool solicited) noexcept {
    if (raise_if_armed(process_, inbox.cq, *inbox.shared_cq, solicited)) [[unlikely]]
      defer_signal(inbox);
  }

 private:
  friend class EpochGuard;

  [[gnu::noinline]] void defer_signal(const InboxView& inbox) noexcept;
  [[gnu::noinline]] void signal_deferred() noexcept;

  Process& process_;
  shm::ReaderEpoch& epoch_;
  uint64_t own_bits_;
  uint32_t epochs_ = 0;
  uint32_t key_ = 0;
  SharedCq* unsignalled_ = nullptr;
  Shard shard_;
  RingWriter ring_;
  KeyCache keys_;
  CqAddress unsignalled_address_{};
  ProxiedAtomic proxied_atomic_;
  std::vector<mem::Piece> many_pieces_;
  uint32_t tickets_ = epoch_.heard_ticket;  // Of announced accesses. Our peer id may have had an earlier holder.
};

// What an initiator finds valid of one QP during an epoch stays usable until the epoch ends: whoever revokes it waits.
class EpochGuard : Immovable {
 public:
  EpochGuard() = default;
  ~EpochGuard() {
    if (initiator_ == nullptr) return;
    if (initiator_->unsignalled_ != nullptr) [[unlikely]]
      initiator_->signal_deferred();
    initiator_->epoch_.word.store(0, std::memory_order_release);
  }

  // At most once. Naming the key that will be used saves a fence. False if the process is moving its pages.
  [[nodiscard]] bool enter(Initiator& initiator, QpId qp, std::optional<uint32_t> key = {}) noexcept {
    initiator_ = &initiator;
    shm::ReaderEpoch& epoch = initiator.epoch_;
    initiator.key_ = key.value_or(initiator.key_);
    ++initiator.epochs_;
    epoch.qp.store(qp, std::memory_order_relaxed);
    epoch.key.store(initiator.key_, std::memory_order_relaxed);
    epoch.xrc_srq.store(0, std::memory_order_relaxed);
    epoch.word.exchange(initiator.epoch_word());  // A full fence: either we see the revocation, or the revoker sees us.
    fence_if_weakly_ordered();
    return initiator.process_.header().paused.load() != shm::Header::kPaused;
  }

 private:
  Initiator* initiator_ = nullptr;
};

constexpr bool is_inside(uint64_t epoch_word) { return (epoch_word & 0xff) == shm::ReaderEpoch::kInside; }
constexpr ProcessId process_of(uint64_t epoch_word) { return static_cast<ProcessId>(epoch_word >> 32); }

}  // namespace uroce::engine
