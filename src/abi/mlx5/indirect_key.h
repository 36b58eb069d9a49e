// A key from mlx5dv_create_mkey. Requests lay it out over other keys.
#pragma once

#include "abi/mlx5/boundary.h"

namespace uroce::abi::mlx5 {

class IndirectKey final : public verbs::Object, public mlx5dv_mkey {
 public:
  using Public = mlx5dv_mkey;
  static constexpr std::string_view kName = "indirect key";

  // Writes the granted number of entries back.
  IndirectKey(verbs::Context& context, mlx5dv_mkey_init_attr& attr);

  uint16_t max_entries() const { return max_entries_; }
  void retire() override;
  bool uses(const Object& other) const override { return other.is_among(pd_); }
  std::string label() const override { return fmt::format("{:#x}", key_); }

 private:
  verbs::Use<verbs::Pd> pd_;
  verbs::Quota quota_;
  uint16_t max_entries_;
  shm::Heap::Block parts_;
  uint32_t key_ = 0;
};

}  // namespace uroce::abi::mlx5
