#include "verbs/ah.h"

namespace uroce::verbs {

Ah::Ah(Context& context, ibv_pd* domain, const ibv_ah_attr& attr)
    : Object(context),
      ibv_ah{&context.context, domain, id()},
      pd_(&context.objects().find<Pd>(domain)),
      protection_(pd_->protection()),
      route_(context.device().resolve(attr)),
      quota_(context.device().usage().ahs, context.profile().max_ah, "max_ah") {
  context.device().check_reachable(attr, route_);
  if (route_.header.destination.is_multicast()) context.engine().take_part_in_multicast();
  if (!route_.is_local() && !route_.by_lid) context.runtime().wire().plan(route_, PeerId::kNone);
}

}  // namespace uroce::verbs
