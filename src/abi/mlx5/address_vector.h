// ConnectX's address vector, which a program copies from an address handle into each entry of a UD QP or a DCI.
#pragma once

#include <map>

#include "abi/mlx5/boundary.h"
#include "verbs/ah.h"

namespace uroce::abi::mlx5 {

mlx5_wqe_av address_vector_of(const verbs::Ah& ah);

// The routes that one QP's entries have named. Needs the control lock.
class Routes {
 public:
  // Only the first 16 bytes count unless it `is_extended`.
  Status find(verbs::Qp& qp, const mlx5_wqe_av& av, bool is_extended, engine::Route& route) noexcept;
  void forget() { known_.clear(); }

 private:
  std::map<std::array<std::byte, sizeof(ibv_ah_attr)>, engine::Route> known_;
};

}  // namespace uroce::abi::mlx5
