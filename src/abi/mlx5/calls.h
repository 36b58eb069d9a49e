// It leaves out mlx5dv.h, so that libmlx5.so.1 can define each function whichever of them that header declares.
#pragma once

#include <infiniband/verbs.h>

struct mlx5dv_clock_info;
struct mlx5dv_context;
struct mlx5dv_context_attr;
struct mlx5dv_cq_init_attr;
struct mlx5dv_mkey;
struct mlx5dv_mkey_init_attr;
struct mlx5dv_obj;
struct mlx5dv_qp_init_attr;

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier)
#define UROCE_CALL(result, name, parameters, arguments) \
  extern "C" [[gnu::visibility("default")]] result uroce_##name parameters;
#include "abi/mlx5/calls.def"
// In the first version, a CQ's cq_uar pointed to the pointer.
UROCE_CALL(int, mlx5dv_init_obj, (mlx5dv_obj * objects, uint64_t types, bool is_first_version), )
// For the functions that we do not offer. Sets errno, and returns it.
UROCE_CALL(int, mlx5dv_refuse, (const char* call), )
// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier)
#undef UROCE_CALL
