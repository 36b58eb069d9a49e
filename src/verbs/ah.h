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
  const ibv_ah_attr& attr() const { return attr_; }
  // Room for the same in ConnectX's format, which lasts as long as the handle.
  std::vector<uint64_t> address_vector;
  AhNumber number() const { return number_; }  // Only on EFA.
  void retire() override;
  bool uses(const Object& other) const override { return other.is_among(pd_); }

 private:
  Use<Pd> pd_;
  PdId protection_;
  ibv_ah_attr attr_;
  engine::Route route_;
  Quota quota_;
  AhNumber number_ = AhNumber::kUnknown;
};

// Gets a resolved route ready for any QP that gives each request an address.
void plan_for_any_qp(Context& context, engine::Route& route);

}  // namespace uroce::verbs
