// The QP state machine: which transitions exist, which attributes each takes, and their ranges.
#pragma once

#include "engine/qp_context.h"
#include "verbs/context.h"

namespace uroce::verbs {

// A call of ibv_modify_qp. Constructing it makes every check, so that applying it cannot fail half way.
// It may let go of the control lock meanwhile.
class QpChange {
 public:
  QpChange(Context& context, const engine::QpContext& qp, const ibv_qp_attr& attr, int mask);

  ibv_qp_state from() const { return from_; }
  ibv_qp_state to() const { return to_; }
  bool has(ibv_qp_attr_mask attribute) const { return (mask_ & attribute) != 0; }

  void apply(engine::QpContext& qp) const;

 private:
  void check_mask(const engine::QpContext& qp) const;
  void check_values(const Profile& profile) const;
  void copy_attributes(engine::QpContext& qp) const;

  const ibv_qp_attr& attr_;
  int mask_;
  ibv_qp_state from_;
  ibv_qp_state to_;
  engine::Route route_;
  Pkey pkey_;
  ibv_mtu port_mtu_{};
  bool unplugged_ = false;
  uint8_t dct_read_depth_ = 0;
};

// Names the bits of an attr_mask.
std::string attribute_list(unsigned mask);

// What ibv_query_qp reports of the shared state.
ibv_qp_attr current_attributes(const engine::QpContext& qp);

// Back to a new QP's attributes. No initiator may be inside.
void clear_attributes(engine::QpContext& qp);

}  // namespace uroce::verbs
