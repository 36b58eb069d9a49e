// A QP's send and receive rings. The engine thread posts what the program has written there, as the program would have.
// Everything needs the control lock.
#pragma once

#include "base/efadv_abi.h"
#include "verbs/qp.h"

namespace uroce::abi::efa {

class WorkRings final : public verbs::WorkRings, progress::Doorbell {
 public:
  explicit WorkRings(verbs::Qp& qp);

  efadv::WqAttr describe_sends() const;
  efadv::WqAttr describe_receives() const;
  void rewind() override;

 private:
  struct Ring {
    Ring(uint32_t count, uint32_t bytes_of_each);
    efadv::WqAttr describe(uint32_t* doorbell, uint32_t max_batch) const;
    const std::byte* entry(uint32_t ahead = 0) const {
      return memory.data() + size_t{(taken + ahead) % entries} * entry_bytes;
    }

    uint32_t entries;
    uint32_t entry_bytes;
    Mapping memory;
    uint32_t taken = 0;
  };

  bool look() override;
  uint32_t rung_in(const Ring& ring, uint32_t doorbell, std::string_view name);
  bool take_send();
  uint32_t take_receive(uint32_t rung);
  void fail(Status cause, std::string_view ring);

  verbs::Qp& qp_;
  Ring sends_;
  Ring receives_;
  alignas(kCacheLine) mutable std::atomic<uint32_t> send_doorbell_ = 0;
  alignas(kCacheLine) bool has_failed_ = false;
  progress::DoorbellWatcher::Watch watch_;
};

}  // namespace uroce::abi::efa
