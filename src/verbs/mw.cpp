#include "verbs/mw.h"

namespace uroce::verbs {

Mw::Mw(Context& context, ibv_pd* domain, ibv_mw_type window_type)
    : Object(context),
      ibv_mw{&context.context, domain, 0, id(), window_type},
      pd_(&context.objects().find<Pd>(domain)),
      quota_(context.device(), Resource::kMw) {
  if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
    refuse(rule::kBadArgument, "the window type is {}, not IBV_MW_TYPE_1 or IBV_MW_TYPE_2",
           static_cast<unsigned>(type));
  rkey = first_key_ = context.engine().keys().reserve(
      type == IBV_MW_TYPE_1 ? engine::KeyKind::kWindow1 : engine::KeyKind::kWindow2, pd_->protection());
}

void Mw::retire() {
  engine::Engine& engine = owner().engine();
  engine.keys().withdraw(first_key_);
  engine.synchronize(engine::Scope::of_key(first_key_), "ibv_dealloc_mw");
  engine.keys().release(first_key_);
}

}  // namespace uroce::verbs
