// Collects the requests of the ibv_wr_ calls, so that they are posted all together or not at all.
#pragma once

#include <vector>

#include "verbs/sender.h"

namespace uroce::verbs {

class Batch : Immovable {
 public:
  explicit Batch(uint64_t send_ops) : send_ops_(send_ops) {}

  // The program holds the lock from one call to another, which the analysis cannot follow.
  void start() noexcept UROCE_LOCK_RULE(no_thread_safety_analysis);
  void abort() noexcept UROCE_LOCK_RULE(no_thread_safety_analysis) { lock_.unlock(); }
  Status complete(Sender& sender, const void* posted_from) noexcept;

  ibv_send_wr& add(const ibv_qp_ex& qp, uint8_t opcode) noexcept;
  // The request last added, or a dummy after noting the mistake.
  ibv_send_wr& last() noexcept;
  // Those of the last request, which has none until then.
  VendorFields& vendor_fields() noexcept;
  bool has(uint64_t send_ops) const { return (send_ops_ & send_ops) != 0; }
  void set_sges(std::span<const ibv_sge> sges) noexcept;
  void set_inline(std::span<const ibv_data_buf> buffers) noexcept;
  void spoil(Status status) noexcept;

 private:
  // The vectors may grow, so requests point into them only once the batch is complete.
  struct Request {
    WorkRequest wr;
    size_t first_sge;
  };

  uint64_t send_ops_;
  Spinlock lock_;
  std::vector<Request> requests_;
  std::vector<ibv_sge> sges_;
  std::vector<std::byte> inline_data_;
  std::vector<std::unique_ptr<VendorFields>> vendor_fields_;  // Kept from batch to batch.
  size_t vendor_fields_in_use_ = 0;
  WorkRequest dummy_{};
  Status mistake_;
  std::string mistake_reason_;
};

}  // namespace uroce::verbs
