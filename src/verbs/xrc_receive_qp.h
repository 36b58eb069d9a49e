// An XRC receive QP has no queues, and any process of its domain may hold a handle to it.
// It lives in the process that created it, until the last handle is gone or that process ends.
#pragma once

#include "verbs/domains.h"
#include "verbs/qp_handle.h"

namespace uroce::verbs {

class XrcReceiveQp final : public QpHandle {
 public:
  XrcReceiveQp(Context& context, ibv_qp_init_attr_ex& attr);
  XrcReceiveQp(Context& context, const ibv_qp_open_attr& attr);

  void modify(const ibv_qp_attr& attr, int mask) override;
  void query(ibv_qp_attr& attr, ibv_qp_init_attr& init_attr) override;
  void retire() override;
  bool uses(const Object& other) const override { return other.is_among(xrcd_); }

 private:
  // Its home's record, as it is now. It holds until the control lock is let go of.
  struct Found {
    const engine::Process& home;
    shm::Sealed<engine::QpAttributes>& attributes;
    std::unique_ptr<engine::QpContext> qp;
  };
  std::optional<Found> locate() const;
  Found find() const;
  void tell(const engine::Process& home) const;
  QpId qp_id() const { return uroce::qp_id(owner().device().index(), number_); }

  Use<Xrcd> xrcd_;
  QueueNumber number_{0};
};

}  // namespace uroce::verbs
