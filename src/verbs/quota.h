// The count of a device's objects against each limit.
#pragma once

#include "base/system.h"
#include "diag/explain.h"

namespace uroce::verbs {

struct Usage {
  uint64_t pds, mrs, mws, ahs, cqs, qps, srqs, device_memory;
};

// Holds some of a limited thing for an object's lifetime.
class Quota : Immovable {
 public:
  Quota(uint64_t& used, uint64_t limit, const char* limit_name, uint64_t amount = 1) : used_(used), amount_(amount) {
    if (limit == 0) refuse(rule::kUnsupported, "{} is 0 on this device", limit_name);
    if (amount > limit - used) refuse(rule::kObjectLimit, "{} is {}, and {} are in use", limit_name, limit, used);
    used += amount;
  }
  ~Quota() { used_ -= amount_; }

 private:
  uint64_t& used_;
  uint64_t amount_;
};

}  // namespace uroce::verbs
