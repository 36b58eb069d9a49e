// --strict: holds queues to the sizes that the program asked for, and CQs to the completions that are to come.
#pragma once

#include <infiniband/verbs.h>

#include <unordered_map>

#include "diag/explain.h"

namespace uroce::inspect {

inline void check_asked(uint64_t used, const char* what, uint64_t asked, const char* field) {
  if (used <= asked) return;
  explain(reject(rule::kUnaskedCapacity, "{} is {}, and {} was asked to be {}", what, used, field, asked),
          "only this NIC's rounding made room");
}

class CqLoads {
 public:
  void add(const ibv_cq* cq, uint32_t asked) { loads_[cq].asked = asked; }
  void remove(const ibv_cq* cq) { loads_.erase(cq); }

  // `completions` is negative for those that have come, or never will.
  void owe(const ibv_cq* cq, int64_t completions) {
    const auto found = loads_.find(cq);
    if (found == loads_.end()) return;
    const int64_t owed = found->second.owed += completions;
    if (completions <= 0) return;
    if (owed <= cq->cqe) return check_asked(owed, "the number of completions to come", found->second.asked, "cqe");
    explain(reject(rule::kCqAtRisk, "it has {} entries, and {} completions are now to come", cq->cqe, owed),
            "the CQ overflows unless it is polled in time");
  }

 private:
  struct Load {
    uint32_t asked;
    int64_t owed = 0;
  };
  std::unordered_map<const ibv_cq*, Load> loads_;
};

}  // namespace uroce::inspect
