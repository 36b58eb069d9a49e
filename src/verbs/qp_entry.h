#pragma once

#include "verbs/attributes.h"
#include "verbs/context.h"

namespace uroce::verbs {

// A QP's number, its place in the shared table and its counters. Peers find it from publish() until withdraw().
class QpEntry : Immovable {
 public:
  QpEntry(Context& context, ibv_qp_type type, size_t wire_shard = 0)
      : quota_(context.device(), Resource::kQp),
        entry_(context.engine(), context.device().index(), type, wire_shard),
        qp_counters_(context.runtime().qp_counters()),
        counters_(qp_counters_.open(entry_.context())) {
    entry_.context().odp_caps = static_cast<uint8_t>(odp_caps(context.profile(), type));
    entry_.context().is_efa = context.device().is_efa();
    entry_.context().may_have_rings = context.device().is_efa() || context.profile().serves_libmlx5();
    entry_.context().is_audited = context.runtime().audit() != nullptr;
  }
  ~QpEntry() { qp_counters_.close(entry_.context()); }

  engine::QpContext& context() { return entry_.context(); }
  diag::Counters& counters() const { return counters_; }

  void publish(engine::EventHandler& handler) {
    context().handler = &handler;
    context().publish();
  }
  void withdraw() { entry_.withdraw(); }

 private:
  Quota quota_;
  engine::Engine::QpEntry entry_;
  inspect::QpCounters& qp_counters_;
  diag::Counters& counters_;
};

}  // namespace uroce::verbs
