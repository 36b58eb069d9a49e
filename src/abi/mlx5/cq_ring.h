// A CQ's ring. The engine thread polls the CQ on the program's behalf, and writes there what it finds.
// Everything but poll and arm needs the control lock.
#pragma once

#include "abi/mlx5/boundary.h"

namespace uroce::abi::mlx5 {

class CqRing final : public verbs::CqRing, progress::Doorbell {
 public:
  explicit CqRing(verbs::Cq& cq);

  void describe(mlx5dv_cq& out, bool is_first_version);
  int poll(std::span<ibv_wc> completions, engine::CqeDetail* detail) noexcept override;
  void arm(bool solicited_only) noexcept override;
  bool resize(uint32_t capacity) override;

 private:
  // With what a CQE has no room for, for a program that polls through verbs.
  struct Completion {
    ibv_wc wc;
    engine::CqeDetail detail;
    bool is_receive;
  };
  enum Record : uint8_t { kConsumed, kArming };
  // No program stores this as an arming, since it has reserved bits set.
  static constexpr uint32_t kNotRung = UINT32_MAX;

  void allocate(uint32_t capacity);
  bool look() override;
  void add(const Completion& completion);
  void write(uint32_t position, const Completion& completion);
  uint32_t unconsumed() const;
  void follow_arming();

  verbs::Cq& cq_;
  uint32_t entries_ = 0;
  Mapping memory_;
  Mapping copies_;  // A Completion for each entry.
  uint32_t written_ = 0;
  uint32_t polled_ = 0;
  uint32_t solicited_until_ = 0;    // The position after the last solicited one.
  uint32_t announced_until_ = 0;    // By the last event.
  std::optional<uint32_t> arming_;  // Until an event has answered it.
  alignas(kCacheLine) std::array<std::atomic<uint32_t>, 2> records_{0, kNotRung};
  alignas(kCacheLine) std::array<uint64_t, 8> uar_{};
  void* uar_address_ = uar_.data();
  progress::DoorbellWatcher::Watch watch_;
};

}  // namespace uroce::abi::mlx5
