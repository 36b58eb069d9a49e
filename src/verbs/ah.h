// Address handles.
#pragma once

#include "verbs/domains.h"

namespace uroce::verbs {

class Ah final : public Object, public ibv_ah {
 public:
  using Public = ibv_ah;
  static constexpr std::string_view kName = "address handle";
  Ah(Context& context, ibv_pd* domain, const ibv_ah_attr& attr);

  PdId protection() const { return protection_; }
  const engine::Route& route() const { return route_; }
  AhNumber number() const { return number_; }  // Only on EFA.
  void retire() override;
  bool uses(const Object& other) const override { return other.is_among(pd_); }

 private:
  Use<Pd> pd_;
  PdId protection_;
  engine::Route route_;
  Quota quota_;
  AhNumber number_ = AhNumber::kUnknown;
};

}  // namespace uroce::verbs
