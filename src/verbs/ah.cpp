#include "verbs/ah.h"

#include "proto/cm_message.h"
#include "verbs/qp.h"

namespace uroce::verbs {
namespace {

// The registry may hold a quarter of a million regions, so it is not the place to look.
template <class Callback>
void for_each_qp_on(Context& context, PdId pd, Callback visit) {
  context.engine().qps().for_each([&](const engine::QpContext& qp) {
    if (auto* queues = qp.pd == pd ? dynamic_cast<Qp*>(qp.handler) : nullptr) visit(*queues);
  });
}

}  // namespace

void plan_for_any_qp(Context& context, engine::Route& route) {
  // No QP is known yet, so the route is tried as QP1 would use it.
  if (!route.is_local() && !route.by_lid) context.runtime().wire().plan(route, proto::kQp1, proto::kQp1);
}

Ah::Ah(Context& context, ibv_pd* domain, const ibv_ah_attr& attr)
    : Object(context),
      ibv_ah{&context.context, domain, id()},
      pd_(&context.objects().find<Pd>(domain)),
      protection_(pd_->protection()),
      attr_(attr),
      route_(context.device().resolve(attr)),
      quota_(context.device(), Resource::kAh) {
  context.device().check_reachable(attr, route_);
  if (route_.header.destination.is_multicast()) context.engine().take_part_in_multicast();
  plan_for_any_qp(context, route_);
  if (!context.device().is_efa()) return;
  number_ = context.runtime().srd().addresses().add(protection_, route_, this);
  if (srd::is_of_this_host(number_)) for_each_qp_on(context, protection_, std::mem_fn(&Qp::publish_address_handles));
}

void Ah::retire() {
  if (number_ == AhNumber::kUnknown) return;
  Runtime& runtime = owner().runtime();
  runtime.doorbells().look_now();
  if (runtime.srd().addresses().remove(protection_, number_, this))
    for_each_qp_on(owner(), protection_, [this](Qp& qp) { qp.lose_address_handle(number_); });
}

}  // namespace uroce::verbs
