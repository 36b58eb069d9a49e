#include "abi/mlx5/indirect_key.h"

namespace uroce::abi::mlx5 {

IndirectKey::IndirectKey(verbs::Context& context, mlx5dv_mkey_init_attr& attr)
    : Object(context),
      mlx5dv_mkey{},
      pd_(&context.objects().find<verbs::Pd>(attr.pd)),
      quota_(context.device(), verbs::Resource::kMr),
      max_entries_(std::min<uint64_t>(round_up(attr.max_entries, 4), UINT16_MAX)),
      parts_(context.engine().heap().allocate((max_entries_ + 1) * sizeof(shm::Sealed<shm::KeyPart>))) {
  if (attr.create_flags == 0)
    refuse(rule::kUnsupported, "create_flags is 0\n  fix: set MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT");
  verbs::check_supported(attr.create_flags, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT | mlx5dv::kMkeyRemoteInvalidate,
                         "create_flags");
  engine::KeyTable& keys = context.engine().keys();
  lkey = rkey = key_ = keys.reserve(engine::KeyKind::kIndirect, pd_->protection());
  keys.give_room(key_, parts_, max_entries_,
                 (attr.create_flags & mlx5dv::kMkeyRemoteInvalidate) != 0 ? engine::kAccessRemoteInvalidate : 0);
  attr.max_entries = max_entries_;
}

void IndirectKey::retire() {
  owner().runtime().doorbells().look_now();
  engine::Engine& engine = owner().engine();
  engine.keys().withdraw(key_);
  engine.synchronize(engine::Scope::of_key(key_), "mlx5dv_destroy_mkey");
  engine.keys().release(key_);
}

}  // namespace uroce::abi::mlx5

mlx5dv_mkey* uroce_mlx5dv_create_mkey(mlx5dv_mkey_init_attr* attr) {
  using namespace uroce::abi;
  return mlx5::pointer_or_null_on_mlx5("mlx5dv_create_mkey", [&] {
    uroce::verbs::Context& context = context_of(attr->pd);
    return context.objects().create<mlx5::IndirectKey>(context, *attr);
  });
}

int uroce_mlx5dv_destroy_mkey(mlx5dv_mkey* mkey) {
  return uroce::abi::destroy<uroce::abi::mlx5::IndirectKey>("mlx5dv_destroy_mkey", mkey);
}
