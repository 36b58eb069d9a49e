// libmlx5.so.1.
#include "abi/mlx5/calls.h"
#include "base/export.h"

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier)
#define UROCE_CALL(result, name, parameters, arguments) \
  UROCE_EXPORT result name parameters { return uroce_##name arguments; }
#include "abi/mlx5/calls.def"

// They look at no argument, so none is declared.
#define UROCE_GIVES_NULL(name) \
  UROCE_EXPORT void* name() { return uroce_mlx5dv_refuse(#name), nullptr; }
#define UROCE_GIVES_ERROR(name) \
  UROCE_EXPORT int name() { return uroce_mlx5dv_refuse(#name); }
#include "abi/mlx5/library/refused.def"
// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier)

asm(".symver init_obj_1_0, mlx5dv_init_obj@MLX5_1.0\n.symver init_obj_1_2, mlx5dv_init_obj@@MLX5_1.2");
UROCE_EXPORT int init_obj_1_0(mlx5dv_obj* objects, uint64_t types) {
  return uroce_mlx5dv_init_obj(objects, types, true);
}
UROCE_EXPORT int init_obj_1_2(mlx5dv_obj* objects, uint64_t types) {
  return uroce_mlx5dv_init_obj(objects, types, false);
}
