// What the functions of libmlx5 have in common.
#pragma once

#include <infiniband/mlx5dv.h>

#include "abi/ibverbs/boundary.h"
#include "abi/mlx5/calls.h"
#include "base/mlx5dv_abi.h"
#include "verbs/qp.h"

namespace uroce::abi::mlx5 {

// None of them can be told from the device. Those of DC are ConnectX-6 Dx's.
inline constexpr uint8_t kLogMostStreams = 8;
inline constexpr size_t kLongestMemcpy = 1 << 26;

// All devices have one profile.
inline bool is_served() noexcept {
  bool is_so = false;
  zero_or_errno("libmlx5", [&] { is_so = verbs::devices().front().profile().serves_libmlx5(); });
  return is_so;
}

// Programs try libmlx5 on every device, so for another NIC EOPNOTSUPP is an answer and is not explained.
template <class Work>
int zero_or_errno_on_mlx5(const char* call, Work work) noexcept {
  if (!is_served()) return errno = EOPNOTSUPP;  // An answer.
  return zero_or_errno(call, work);
}

template <class Work>
auto pointer_or_null_on_mlx5(const char* call, Work work) noexcept {
  decltype(work()) result = nullptr;
  zero_or_errno_on_mlx5(call, [&] { result = work(); });
  return result;
}

// Null if it is an XRC receive QP.
inline verbs::Qp* find_with_queues(const ibv_qp* qp) { return dynamic_cast<verbs::Qp*>(&find<verbs::QpHandle>(qp)); }

extern const mlx5dv::QpCalls kVendorBuilders;

}  // namespace uroce::abi::mlx5
