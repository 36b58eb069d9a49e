#include "verbs/ah.h"

#include "proto/cm_message.h"

namespace uroce::verbs {

Ah::Ah(Context& context, ibv_pd* domain, const ibv_ah_attr& attr)
    : Object(context),
      ibv_ah{&context.context, domain, id()},
      pd_(&context.objects().find<Pd>(domain)),
      protection_(pd_->protection()),
      route_(context.device().resolve(attr)),
      quota_(context.device(), Resource::kAh) {
  context.device().check_reachable(attr, route_);
  if (route_.header.destination.is_multicast()) context.engine().take_part_in_multicast();
  // No QP is known yet, so the route is tried as QP1 would use it.
  if (!route_.is_local() && !route_.by_lid) context.runtime().wire().plan(route_, proto::kQp1, proto::kQp1);
}

}  // namespace uroce::verbs
