// What stands between a post and the transport once hooks are enabled: each request may be noted, be held back for
// a time, or have its outcome decided. Needs the QP's shard lock.
#pragma once

#include <deque>

#include "engine/transport.h"
#include "verbs/context.h"
#include "verbs/request_faults.h"

namespace uroce::verbs {

class Interceptor final : public engine::Task, engine::SendObserver {
 public:
  // `shard` and `transport` are the QP's, and change only while nothing is scheduled.
  Interceptor(Context& context, engine::QpContext& qp, engine::SendQueue& queue, const engine::Shard& shard,
              engine::Transport* const& transport);

  // Takes over entries that are filled in past the queue's end, and runs the transport.
  void admit(uint32_t count);
  // Lets the transport see those that are due, and arranges for the rest. Only a fault's delay outlasts `catches_up`.
  void release(Instant now, bool catches_up);
  void unschedule() { context_.engine().shards().remove(shard_, *this); }
  void forget();

 private:
  struct Held {
    Instant due;     // By --strict or --chaos. From then on, any poll releases it.
    Instant latest;  // The engine thread does, if no poll has come.
    Instant
        fault_ends;  // Only the engine thread may see to this, since it first brings about the incidents that are due.
  };
  struct LateCompletion {
    engine::SendWqe* entry;
    Instant due;
  };

  void run() noexcept override;
  [[gnu::noinline]] bool on_finished(engine::SendWqe& entry, uint32_t position, bool has_completion) noexcept override;
  void on_moved(uint32_t posted_at, uint32_t position) noexcept override {
    if (audit_ != nullptr) audit_->on_moved(qp_, posted_at, position);
  }

  void audit_post(engine::SendWqe& entry, uint32_t position);
  void hold_chaotically(engine::SendWqe& entry, Held& held);
  void release_first();
  void release_due(Instant now, Instant faults_until, bool catches_up);
  void return_late();
  bool is_flushing() const { return qp_.state >= IBV_QPS_SQE; }

  Context& context_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  const engine::Shard& shard_;
  engine::Transport* const& transport_;
  inspect::Audit* audit_;
  bool is_strict_;
  bool delays_completions_;
  RequestFaults faults_;
  std::deque<Held> held_;
  std::deque<LateCompletion> late_completions_;
  uint64_t requests_ = 0;
  uint64_t completions_ = 0;
};

}  // namespace uroce::verbs
