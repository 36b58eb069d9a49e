#pragma once

#include "verbs/context.h"

namespace uroce::verbs {

// A QP's entry in the shared table. Peers find it from publish() until stop(); withdraw() comes last.
class QpEntry : Immovable {
 public:
  QpEntry(Context& context, ibv_qp_type type)
      : engine_(context.engine()),
        quota_(context.device().usage().qps, context.profile().max_qp, "max_qp"),
        index_(engine_, engine::Subject::kQp),
        shared_(*std::construct_at(&engine_.shared().qps[index_.get()])),
        qp_counters_(context.runtime().qp_counters()),
        counters_(qp_counters_.open(shared_)) {
    shared_.type = type;
    // Until it is on a port, its device is known all the same.
    shared_.route.from.device = context.device().index();
    engine_.shared().failures[index_.get()].state = engine::Failure::State::kNone;
  }
  ~QpEntry() { qp_counters_.close(shared_); }

  engine::QpContext& shared() const { return shared_; }
  diag::Counters& counters() const { return counters_; }
  QueueNumber number() const { return index_.number(); }

  void publish(engine::EventHandler& handler) {
    shared_.qpn = number();
    shared_.handler = &handler;
  }
  void stop() {
    shared_.state = IBV_QPS_RESET;
    engine_.quiesce();
  }
  void withdraw() {
    shared_.qpn = QueueNumber{0};
    shared_.handler = nullptr;
  }

 private:
  engine::Engine& engine_;
  Quota quota_;
  engine::Engine::TableIndex index_;
  engine::QpContext& shared_;
  inspect::QpCounters& qp_counters_;
  diag::Counters& counters_;
};

}  // namespace uroce::verbs
