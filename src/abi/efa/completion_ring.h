// A CQ's ring. The engine thread polls the CQ on the program's behalf, and writes there what it finds.
// Everything but poll and arm needs the control lock.
#pragma once

#include "abi/efa/ring_formats.h"
#include "verbs/cq.h"

namespace uroce::abi::efa {

class CompletionRing final : public verbs::CqRing, progress::Doorbell {
 public:
  explicit CompletionRing(verbs::Cq& cq);
  ~CompletionRing() override;

  efadv::CqAttr describe() const;
  int poll(std::span<ibv_wc> completions, engine::CqeDetail* detail) noexcept override;
  void arm(bool solicited_only) noexcept override;

 private:
  // No program stores this, since it has reserved bits set.
  static constexpr uint32_t kNotRung = 0x1fff'0000;

  bool look() override;
  void write(const ibv_wc& wc);
  void follow_doorbell();

  verbs::Cq& cq_;
  uint32_t entries_;
  Mapping memory_;
  std::vector<ibv_wc> copies_;  // Of the entries, with the whole wr_id, for a program that polls through verbs.
  uint32_t written_ = 0;
  uint32_t polled_ = 0;
  std::optional<uint32_t> arming_;  // The doorbell's last value, until an event has answered it.
  alignas(kCacheLine) mutable std::atomic<uint32_t> doorbell_ = kNotRung;
  alignas(kCacheLine) progress::DoorbellWatcher::Watch watch_;
};

}  // namespace uroce::abi::efa
