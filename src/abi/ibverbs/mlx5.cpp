// The one function of libmlx5 that we stand in for. perftest 25.01 calls it on any ConnectX, without asking
// mlx5dv_is_supported first, and creates no QP if it fails. The stock library goes on declining the device, so
// programs that do ask keep to ordinary verbs.
#include "abi/ibverbs/boundary.h"

using namespace uroce;
using namespace uroce::abi;

// How it begins in every version of mlx5dv.h. Each later field is filled in only if comp_mask comes back with its bit.
struct mlx5dv_context {
  uint8_t version;
  uint64_t flags;
  uint64_t comp_mask;
};

// Exported with no version, it satisfies a program that was linked against MLX5_1.0.
UROCE_EXPORT int mlx5dv_query_device(ibv_context* context, mlx5dv_context* attrs_out) {
  constexpr std::string_view kDriverOfLibmlx5 = "mlx5_core";
  bool is_served = false;
  const int error = zero_or_errno(__func__, [&] {
    is_served = verbs::Context::find(context).profile().pci_driver == kDriverOfLibmlx5;
    if (is_served) *attrs_out = {};  // No vendor feature is offered.
  });
  if (error != 0 || is_served) return error;
  return EOPNOTSUPP;  // An answer, as libmlx5 gives it for another vendor's device.
}
