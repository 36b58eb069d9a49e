// What every ibv_qp is, whether or not it has queues.
#pragma once

#include "verbs/context.h"
#include "verbs/qp_change.h"

namespace uroce::verbs {

class QpHandle : public Object, public ExtendedQp {
 public:
  using Public = ibv_qp;
  static constexpr std::string_view kName = "QP";

  ibv_qp* as_public() { return &qp_base; }

  virtual void modify(const ibv_qp_attr& attr, int mask) = 0;
  virtual void query(ibv_qp_attr& attr, ibv_qp_init_attr& init_attr) = 0;
  std::string label() const override { return fmt::format("{:#x}", qp_base.qp_num); }
  int32_t events_owed() const override { return debt_.owed(); }

  // `events` has a bit for each ibv_event_type.
  void raise(uint32_t events) {
    // Peers write them, and the program would take any other kind's element for something else.
    constexpr uint32_t kOfQps = 1 << IBV_EVENT_QP_FATAL | 1 << IBV_EVENT_QP_REQ_ERR | 1 << IBV_EVENT_QP_ACCESS_ERR |
                                1 << IBV_EVENT_COMM_EST | 1 << IBV_EVENT_SQ_DRAINED |
                                1 << IBV_EVENT_QP_LAST_WQE_REACHED;
    for (events &= kOfQps; events != 0; events &= events - 1) {
      owner().events().push({{.qp = &qp_base}, static_cast<ibv_event_type>(std::countr_zero(events))}, debt_);
    }
  }

 protected:
  QpHandle(Context& context, const ExtendedQp& operations, ibv_qp_type type, void* user_context)
      : Object(context), ExtendedQp(operations) {
    qp_base.context = &context.context;
    qp_base.qp_context = user_context;
    qp_base.handle = id();
    qp_base.qp_type = engine::is_dc_type(type) ? IBV_QPT_DRIVER : type;
    qp_base.state = IBV_QPS_RESET;
  }
  void withdraw_events() { owner().events().withdraw(debt_); }

 private:
  EventDebt debt_{qp_base.events_completed};
};

// How the program learns that its QP has refused a request. `events` has a bit for each ibv_event_type.
inline std::string_view symptom_of(uint32_t events) {
  if ((events >> IBV_EVENT_QP_ACCESS_ERR & 1) != 0) return "IBV_EVENT_QP_ACCESS_ERR";
  if ((events >> IBV_EVENT_QP_FATAL & 1) != 0) return "IBV_EVENT_QP_FATAL";
  return (events >> IBV_EVENT_QP_REQ_ERR & 1) != 0 ? "IBV_EVENT_QP_REQ_ERR" : "the error state";
}

}  // namespace uroce::verbs
