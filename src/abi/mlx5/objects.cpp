// mlx5dv_init_obj. An object gets its ring when the program first asks for it.
#include "abi/mlx5/cq_ring.h"
#include "abi/mlx5/work_rings.h"
#include "verbs/device_memory.h"

using namespace uroce;
using namespace uroce::abi;
using namespace uroce::abi::mlx5;

namespace {

void show(ibv_qp* pointer, mlx5dv_qp& out) {
  verbs::Qp* qp = mlx5::find_with_queues(pointer);
  if (qp == nullptr) refuse(rule::kBadArgument, "an XRC receive QP has no queues");
  if (qp->rings() == nullptr) qp->add_rings(std::make_unique<QpRings>(*qp));
  static_cast<QpRings*>(qp->rings())->describe(out);
}

void show(verbs::Cq& cq, mlx5dv_cq& out, bool is_first_version) {
  if (!cq.ring()) cq.ring() = std::make_unique<CqRing>(cq);
  static_cast<CqRing&>(*cq.ring()).describe(out, is_first_version);
}

void show(verbs::Srq& srq, mlx5dv_srq& out) {
  if (!srq.ring()) srq.ring() = std::make_unique<SrqRing>(srq);
  static_cast<SrqRing&>(*srq.ring()).describe(out);
}

void show(verbs::Ah& ah, mlx5dv_ah& out) {
  const auto words = std::bit_cast<std::array<uint64_t, sizeof(mlx5_wqe_av) / sizeof(uint64_t)>>(address_vector_of(ah));
  if (ah.address_vector.empty()) ah.address_vector.assign(words.begin(), words.end());
  copy_out(&out, sizeof out, mlx5dv_ah{reinterpret_cast<mlx5_wqe_av*>(ah.address_vector.data()), 0});
}

// As far as the first version of the structure goes.
void show(verbs::DeviceMemory& memory, mlx5dv_dm& out) {
  const std::span<std::byte> bytes = memory.all_bytes();
  copy_out(&out, offsetof(mlx5dv_dm, comp_mask) + sizeof out.comp_mask, mlx5dv_dm{bytes.data(), bytes.size(), 0});
}

}  // namespace

int uroce_mlx5dv_init_obj(mlx5dv_obj* objects, uint64_t types, bool is_first_version) {
  return zero_or_errno_on_mlx5("mlx5dv_init_obj", [&] {
    const auto has = [&](uint64_t type) { return (types & type) != 0; };
    verbs::check_supported(
        types, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ | MLX5DV_OBJ_DM | MLX5DV_OBJ_AH | MLX5DV_OBJ_PD,
        "obj_type");
    if (has(MLX5DV_OBJ_QP)) show(objects->qp.in, *objects->qp.out);
    if (has(MLX5DV_OBJ_CQ)) show(find<verbs::Cq>(objects->cq.in), *objects->cq.out, is_first_version);
    if (has(MLX5DV_OBJ_SRQ)) show(find<verbs::Srq>(objects->srq.in), *objects->srq.out);
    if (has(MLX5DV_OBJ_DM)) show(find<verbs::DeviceMemory>(objects->dm.in), *objects->dm.out);
    if (has(MLX5DV_OBJ_AH)) show(find<verbs::Ah>(objects->ah.in), *objects->ah.out);
    if (has(MLX5DV_OBJ_PD))
      copy_out(objects->pd.out, sizeof(mlx5dv_pd),
               mlx5dv_pd{static_cast<uint32_t>(find<verbs::Pd>(objects->pd.in).protection()), 0});
  });
}
