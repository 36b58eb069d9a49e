// The rings of a QP and of an SRQ. The engine thread posts what the program has written there, as the program would
// have. Everything needs the control lock.
#pragma once

#include "abi/mlx5/address_vector.h"
#include "abi/mlx5/receive_ring.h"

namespace uroce::abi::mlx5 {

class QpRings final : public verbs::WorkRings, progress::Doorbell {
 public:
  explicit QpRings(verbs::Qp& qp);

  void describe(mlx5dv_qp& out) const;
  void rewind() override;

 private:
  bool look() override;
  bool follow_sends();
  uint32_t take_send(uint32_t rung);

  verbs::Qp& qp_;
  uint32_t blocks_;
  Mapping sends_;
  std::optional<ReceiveRing> receives_;
  alignas(kCacheLine) std::array<std::atomic<uint32_t>, 2> own_records_{};  // If it has no receive queue.
  alignas(kCacheLine) std::atomic<uint32_t>* records_;
  uint32_t taken_ = 0;
  bool has_failed_ = false;
  Routes routes_;
  verbs::VendorFields entry_;
  progress::DoorbellWatcher::Watch watch_;
};

class SrqRing final : public verbs::WorkRings, progress::Doorbell {
 public:
  explicit SrqRing(verbs::Srq& srq);

  void describe(mlx5dv_srq& out) const;
  void rewind() override {}

 private:
  bool look() override;

  verbs::Srq& srq_;
  ReceiveRing receives_;
  const void* asked_from_ = diag::CallSite::keep_always();
  progress::DoorbellWatcher::Watch watch_;
};

}  // namespace uroce::abi::mlx5
