// Applies --fault to the requests of one QP as they are posted. Needs the QP's shard lock.
#pragma once

#include "inspect/fault/injector.h"
#include "verbs/context.h"

namespace uroce::verbs {

// The transport then only completes it.
void replace_with(ibv_wc_status status, engine::SendWqe& entry);

class RequestFaults {
 public:
  RequestFaults(Context& context, engine::QpContext& qp, engine::SendQueue& queue)
      : context_(context), qp_(qp), queue_(queue) {}

  // Gives how long the request is held up, as the next two do.
  Duration apply(engine::SendWqe& entry);

 private:
  Duration force_not_ready(engine::SendWqe& entry, const fault::Occasion& occasion);
  Duration lose_in_shared_memory(engine::SendWqe& entry, fault::Occasion occasion);
  bool is_reliable() const {
    return (engine::type_bit(qp_.type) & engine::kReliableTypes) != 0 || qp_.type == engine::kSrd;
  }
  void decide(engine::SendWqe& entry, ibv_wc_status status, const fault::Spec& cause);

  Context& context_;
  engine::QpContext& qp_;
  engine::SendQueue& queue_;
  uint64_t requests_ = 0;
};

}  // namespace uroce::verbs
