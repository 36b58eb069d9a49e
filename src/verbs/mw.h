// Memory windows.
#pragma once

#include "verbs/domains.h"

namespace uroce::verbs {

class Mw final : public Object, public ibv_mw {
 public:
  using Public = ibv_mw;
  static constexpr std::string_view kName = "window";
  Mw(Context& context, ibv_pd* domain, ibv_mw_type window_type);
  void retire() override;
  bool uses(const Object& other) const override { return other.is_among(pd_); }

 private:
  Use<Pd> pd_;
  Quota quota_;
  uint32_t first_key_ = 0;
};

}  // namespace uroce::verbs
