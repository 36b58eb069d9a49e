// What stands between a post and the transport once hooks are enabled: each request may be noted, be held back for
// a time, or have its outcome decided. Neither transport knows of it. Needs the QP's shard lock.
#pragma once

#include <deque>

#include "inspect/fault/injector.h"
#include "verbs/context.h"

namespace uroce::verbs {

// Long enough that a program which does not wait for the completion gets ahead of its request.
inline constexpr std::chrono::microseconds kStrictDelay{50};

class Interceptor : Immovable {
 public:
  Interceptor(Context& context, engine::QpContext& qp, engine::SendQueue& queue)
      : context_(context), qp_(qp), queue_(queue) {}

  // Takes over entries that are filled in past the queue's end.
  void admit(uint32_t count);
  // Lets the transport see those that are due by then, and has the QP attended to when the next is.
  void release(Instant now);
  void forget() { held_.clear(); }

 private:
  struct Held {
    Instant due;
    uint64_t digest;
  };

  // Each gives how long the request is held up.
  Duration apply_faults(engine::SendWqe& entry);
  Duration force_not_ready(engine::SendWqe& entry, const fault::Occasion& occasion);
  Duration lose_in_shared_memory(engine::SendWqe& entry, fault::Occasion occasion);
  bool is_reliable() const { return (engine::type_bit(qp_.type) & engine::kReliableTypes) != 0; }
  void decide(engine::SendWqe& entry, ibv_wc_status status, const fault::Spec& cause);

  Context& context_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  std::deque<Held> held_;
  uint64_t requests_ = 0;
};

}  // namespace uroce::verbs
