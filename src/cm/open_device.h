// A device as librdmacm keeps it open, and the domains that it makes for programs which bring none.
#pragma once

#include <memory>

#include "verbs/context.h"
#include "verbs/domains.h"

namespace uroce::cm {

// Shared by the ids on one device, and gone with the last of them. Needs the control lock.
class DefaultDomains : Immovable {
 public:
  explicit DefaultDomains(verbs::Context& context);
  ~DefaultDomains();

  ibv_context* context() const { return &context_.context; }
  ibv_pd* pd() const { return pd_; }
  ibv_xrcd* xrcd();

 private:
  verbs::Context& context_;
  ibv_pd* pd_;
  ibv_xrcd* xrcd_ = nullptr;
};

// One for each device, never closed. These need the control lock.
verbs::Context& shared_context(verbs::Device& device, const verbs_context& operations);

}  // namespace uroce::cm
