// A request that has been passed over, with a copy of its WQE. It stays at one address until it is finished.
#pragma once

#include <list>

#include "engine/announcer.h"
#include "engine/retry.h"
#include "engine/send_queue.h"
#include "transport/srd/answer.h"

namespace uroce::srd {

struct Request;
struct Destination;

class AnswerListener {
 public:
  // The answer is final, or from the wire kNotReady. `fetched` is what a READ found, if that has yet to be placed.
  virtual void on_answer(Request& request, Answer answer, const std::byte* fetched) noexcept = 0;

 protected:
  ~AnswerListener() = default;
};

// How far a request has got on the wire. All counts are of segments.
struct Flight {
  using Place = std::optional<std::list<Request*>::iterator>;

  Destination* destination = nullptr;
  uint64_t id = 0;  // Its incarnation and sequence.
  uint32_t segments = 0;
  uint32_t sent = 0;
  uint32_t done = 0;
  uint32_t sent_ever = 0;
  uint32_t weight = 0;  // Counted in the destination's window.
  Psn newest{0};
  Instant paused_until = kNever;
  Place among_ready{};
  Place among_unanswered{};
  Place among_paused{};
};

struct Request final : engine::RingWaiter, Immovable {
  enum class Stage : uint8_t { kFree, kHeld, kWaiting, kInRing, kOnWire };

  Request(AnswerListener& owner, const engine::SendQueue& queue, uint16_t index, Duration early_resend)
      : listener(owner), slot(index), bytes(queue.slot_bytes()), retries(queue.qp().attr, early_resend) {}

  void on_copy_ended(Outcome outcome, Status cause, const std::byte* fetched) noexcept override {
    if (outcome == Outcome::kLost)
      cause = reject(rule::kPeerAbsent, "the process of QP {:#x} has exited", wqe->datagram().qpn.raw());
    const EfaStatus failure = outcome == Outcome::kLost ? EfaStatus::kRemoteBadQp : EfaStatus::kRemoteBadAddress;
    listener.on_answer(*this, outcome == Outcome::kCopied ? Answer::success() : Answer::failure(failure, cause),
                       fetched);
  }

  AnswerListener& listener;
  uint16_t slot;
  Stage stage = Stage::kFree;
  uint32_t posted_at = 0;
  std::vector<std::byte> bytes;
  engine::SendWqe* wqe = nullptr;  // In those.

  engine::RetryPolicy retries;
  bool was_not_ready = false;
  engine::Announcer announcer;
  engine::RingWriter* ring = nullptr;
  Flight flight;
};

}  // namespace uroce::srd
